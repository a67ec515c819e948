"""`python -m nearfar`."""

from nearfar.cli.app import main

main()
