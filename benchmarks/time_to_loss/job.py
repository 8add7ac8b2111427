"""What a trial and its workers tell each other. It goes through files, so none of it is on the links."""

from msgspec import Struct, json


class Job(Struct, frozen=True):
    method: str
    options: dict
    rate: float
    seed: int
    steps: int
    expected_steps: float
    step_seconds: list[float]  # for each worker; 0 is no padding
    bits_per_second: list[float | None]  # for each worker; None is not shaped

    @property
    def workers(self):
        return len(self.step_seconds)

    def is_hindered(self, rank):
        """Whether this worker is slower than the first, or has a slower link. It stops when that one does."""
        own = (self.step_seconds[rank], self.bits_per_second[rank])
        return own != (self.step_seconds[0], self.bits_per_second[0])


class WorkerReport(Struct):
    """Moments are those of the monotonic clock, which all hosts share."""

    began: list[float]  # each step, and then the ending
    trained: list[float]
    ended: float
    checksum: float  # of the merged model


class Mailbox:
    def __init__(self, directory):
        self.directory = directory

    def path(self, name):
        return self.directory / name

    def has(self, name):
        return self.path(name).exists()

    def write(self, name, value):
        self.path(name).write_bytes(json.encode(value))

    def read(self, name, kind):
        return json.decode(self.path(name).read_bytes(), type=kind)
