"""The process that imports one upload. `actions.uploads` starts it, and speaks to it on its standard streams."""

import sys

import django

lazy from coevolve.server.actions.uploads import work

if __name__ == "__main__":
    django.setup()
    sys.stdout.buffer.write(work(sys.stdin.buffer.read()))
