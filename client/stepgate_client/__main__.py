"""`python -m stepgate_client` is the `stepgate` program."""

from stepgate_client.cli import main

main()
