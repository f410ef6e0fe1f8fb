"""One file per report, named after its case. `repros.suite.catalog` finds them; there is no registry."""
