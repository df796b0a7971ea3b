"""A program that removes a container, for when the process that started it has died."""

import sys

if __name__ == "__main__":
    import docker

    docker.from_env().api.remove_container(sys.argv[1], v=True, force=True)
