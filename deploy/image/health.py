"""The image's health check: succeeds while the server in this container is ready."""

import http.client
import os
import sys

port = os.environ.get("ATTND_PORT", "")
connection = http.client.HTTPConnection("127.0.0.1", int(port) if port.isdecimal() else 8000, timeout=4)
try:
    connection.request("GET", "/health/ready")
    answer = connection.getresponse()
except OSError as error:
    sys.exit(f"no answer on port {connection.port}: {error}")
sys.exit(0 if answer.status == 200 else answer.read().decode())
