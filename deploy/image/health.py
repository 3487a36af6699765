"""The image's health check: succeeds while the server in this container is ready."""

import http.client
import os
import sys

host = os.environ.get("ATTND_HOST") or "0.0.0.0"
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
port = os.environ.get("ATTND_PORT", "")  # Kubernetes may have put a URL there
connection = http.client.HTTPConnection(host, int(port) if port.isdecimal() else 8000, timeout=4)
try:
    connection.request("GET", "/health/ready")
    answer = connection.getresponse()
except OSError as error:
    sys.exit(f"no answer from {host} on port {connection.port}: {error}")
sys.exit(0 if answer.status == 200 else answer.read().decode())
