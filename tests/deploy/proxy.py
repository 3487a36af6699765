"""A real HAProxy on the shipped files, and the DNS server in which it finds the replicas."""

import re
import ssl

import httpx
from dnslib import QTYPE, RCODE, RR, A
from dnslib.server import DNSLogger, DNSServer

from tests.deploy.tools import DEPLOY, Daemon, free_port, new_host, poll, tool
from tests.service.harness import wait_until

START = DEPLOY / "haproxy/start.sh"
DOMAIN = ".replicas.test"


class Dns:
    """Answers for the replicas in `hosts`, as a headless Service does."""

    def __init__(self):
        self.hosts, self.is_broken = {}, False
        self._server = DNSServer(self, new_host(), 0, logger=DNSLogger(logf=lambda line: None))
        self.address = "{}:{}".format(*self._server.server.server_address)
        self._server.start_thread()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop()
        self._server.server.server_close()

    def resolve(self, question, _):
        answer, name = question.reply(), question.q.qname
        host = self.hosts.get(str(name).removesuffix(f"{DOMAIN}."))
        if self.is_broken or not host:
            answer.header.rcode = RCODE.SERVFAIL if self.is_broken else RCODE.NXDOMAIN
        elif question.q.qtype == QTYPE.A:
            answer.add_answer(RR(name, rdata=A(host), ttl=1))
        return answer


class Proxy(Daemon):
    def __init__(self, dns, host=None, **variables):
        tool("haproxy")
        self.address = host or new_host(), free_port()
        listen, admin = "{}:{}".format(*self.address), f"{new_host()}:{free_port()}"
        places = {"PROXY_LISTEN": listen, "PROXY_ADMIN": admin, "PROXY_NAMESERVER": dns.address}
        super().__init__(START, PROXY_MAXCONN="256", **places, **variables)
        pem = variables.get("PROXY_TLS_FILE")
        self.admin = admin
        self.http = httpx.Client(
            base_url=f"{'https' if pem else 'http'}://{listen}",
            verify=ssl.create_default_context(cafile=pem) if pem else False,
            timeout=120,
            trust_env=False,
        )
        try:
            wait_until(lambda: self.answers(self.http, f"http://{admin}/health"))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def _replicas(self, pattern):
        text = self.http.get(f"http://{self.admin}/metrics?scope=server").text
        return set(re.findall(pattern.format(r'proxy="replicas",server="([^"]+)"'), text))

    def in_state(self, state):
        return self._replicas(rf'haproxy_server_status{{{{{{}},state="{state}"}}}} 1')

    def wait_ready(self, *names):
        """Until just these take stateless requests, each after a check that it has passed."""
        passed = r'haproxy_server_check_status{{{},state="L7OK"}} 1'
        poll(lambda: self.in_state("UP") == set(names) <= self._replicas(passed))
