rules:
  self-repository:
    disable: true # it asks for `uses: $/...`, which actionlint rejects
