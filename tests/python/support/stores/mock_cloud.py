"""The services that hand out AWS credentials, on loopback: metadata, containers, STS and SSO."""

import datetime
import json
import threading

from support.stores.loopback_server import Handler, LoopbackServer


class MockCloud(LoopbackServer):
    """Each request for credentials gets the token `token`, or is refused while that is None."""

    def __init__(self):
        super().__init__(_Handler)
        self.token = "first"
        self.lookups = 0
        self._lock = threading.Lock()

    def answer(self, method, path, body):
        """Returns the status and the text of the reply."""
        if path == "/latest/api/token":
            return 200, "session"
        if path == "/latest/meta-data/iam/security-credentials/":
            return 200, "trainer"
        with self._lock:
            self.lookups += 1
        if (token := self.token) is None:
            return 403, "{}"
        # A time that is not in UTC must be read rightly too.
        zone = datetime.timezone(datetime.timedelta(hours=-7))
        expiry = datetime.datetime.now(zone) + datetime.timedelta(hours=1)
        keys = {"AccessKeyId": "FETCHED", "SecretAccessKey": "hidden secret"}
        keys |= {"SessionToken": token, "Expiration": expiry.isoformat()}
        if method == "POST":
            action = "AssumeRoleWithWebIdentity" if b"WebIdentity" in body else "AssumeRole"
            text = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
            result = f"<{action}Result><Credentials>{text}</Credentials></{action}Result>"
            return 200, f"<{action}Response>{result}</{action}Response>"
        if path.startswith("/federation/credentials"):
            role = {name[0].lower() + name[1:]: value for name, value in keys.items()}
            role["expiration"] = int(expiry.timestamp() * 1000)
            return 200, json.dumps({"roleCredentials": role})
        return 200, json.dumps(keys | {"Token": token, "Version": 1})


class _Handler(Handler):
    def _serve(self):
        status, text = self.server.answer(self.command, self.path, self.read_body())
        self.reply(status, text.encode())

    do_GET = do_PUT = do_POST = _serve
