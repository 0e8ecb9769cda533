"""`python -m pdfsm` is the `pdfsm` command."""

from pdfsm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
