"""What every group of local servers promises as a context manager."""

from abc import ABC, abstractmethod
from typing import Self


class Launcher(ABC):
    """Entering it starts its servers and waits for them. Leaving it, or failing to enter, stops them all."""

    def __enter__(self) -> Self:
        try:
            self._launch()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
