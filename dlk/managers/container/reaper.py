"""A program that removes a container when the process that started both has died.

That process holds this one's stdin, and ends it by a signal when it has cleaned up by itself.
"""

import sys

if __name__ == "__main__":
    sys.stdin.read()

    import docker

    docker.from_env().api.remove_container(sys.argv[1], v=True, force=True)
