website:
  sidebar:
    collapse-level: 1
    contents:
      - index.ipynb
      - {section: "1. Output codes", contents: "1_ecoc/*.ipynb"}
      - {section: "2. Incremental SVMs", contents: "2_svm/*.ipynb"}
      - {section: "3. DeepECOC", contents: "3_deep/*.ipynb"}
      - {section: "4. Similarity", contents: "4_similarity/*.ipynb"}
      - {section: "5. MUTE", contents: "5_mute/*.ipynb"}
      - {section: "6. Robustness", contents: "6_robustness/*.ipynb"}
      - {section: "7. Experiments", contents: "7_experiments/*.ipynb"}
      - {section: "Guides", contents: "guides/*.ipynb"}
      - {section: "API", contents: "api/*.ipynb"}
      - {section: "Appendix A. Shared parts", contents: "common/*.ipynb"}
      - {section: "Appendix B. Training networks", contents: "nets/*.ipynb"}
      - {section: "Appendix C. The command line", contents: "app/*.ipynb"}
