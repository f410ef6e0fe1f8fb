"""What the entry point `repros` loads. A conftest.py can then name the plugin too, and pytest registers it once."""

pytest_plugins = ["repros.pytest_plugin"]
