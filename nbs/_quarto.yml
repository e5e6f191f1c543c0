project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml
    css: site.css
    format-links: false
    code-overflow: wrap
    grid: {body-width: 1000px}

website:
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
