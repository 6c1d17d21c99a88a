"""One process per rank. `test_*.py` launch the scenarios that the other files hold."""
