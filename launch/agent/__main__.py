import os
import sys

from .serve import Agent

if __name__ == "__main__":
    agent = Agent()
    try:
        agent.serve(leased="--leased" in sys.argv)
    finally:
        agent.close()
    os._exit(0)  # a thread may be stuck on a pipe that nobody reads
