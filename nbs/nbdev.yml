project:
  output-dir: _docs

website:
  title: "ecoc_lit"
  site-url: "/"
  description: "Error-correcting output codes, from exact incremental SVMs to multi-hot CNNs: a book that runs"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
