"""One file per report, named after its case. `repros.catalog` finds them; there is no registry."""
