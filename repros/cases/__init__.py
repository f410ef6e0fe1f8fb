"""One file per report, named after its case. `harness.catalog` finds them; there is no registry."""
