"""What every package needs: errors, files, versions and processes. It imports no other package of ours."""
