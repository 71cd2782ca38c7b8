"""The mock S3, with the faults of a failing disk, outages, and tokens that expire."""

import collections
import threading

from support.stores.mock_store import MockStore


class FailingS3(MockStore):
    request_queue_size = 128

    def __init__(self):
        super().__init__()
        self.fault = self._refusal
        self.requests = collections.deque(maxlen=0)  # A long run makes millions.
        # The only session token that it accepts.
        self.token = 0
        self.is_away = False
        self.struck = 0
        self._orders = threading.Condition()
        self._failing, self._spared, self._failed = None, 0, 0

    def fail(self, kind, spared, failed):
        """Of the next requests that "read" or "write", `spared` succeed and then `failed` fail."""
        with self._orders:
            self._failing, self._spared, self._failed, self.struck = kind, spared, failed, 0
            self._orders.notify_all()

    def hold_data(self):
        """Stalls whoever writes a step's data file."""
        self.fail("hold", 0, 0)

    def heal(self):
        self.is_away = False
        self.fail(None, 0, 0)

    def _refusal(self, request):
        with self._orders:
            if request.method == "PUT" and request.key.endswith(".distcp"):
                self.struck += self._failing == "hold"
                self._orders.wait_for(lambda: self._failing != "hold")
            if self.is_away:
                return 503, "ServiceUnavailable"
            if request.headers["X-Amz-Security-Token"] != str(self.token):
                return 400, "ExpiredToken"
            if self._failing == ("read" if request.method == "GET" else "write"):
                self._spared -= 1
                if -self._failed <= self._spared < 0:
                    self.struck += 1
                    return 403, "AccessDenied"
        return None
