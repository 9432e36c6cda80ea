"""Amazon's access points and directory buckets as its API reference describes them.

The client takes this server as its HTTP proxy, so no name is looked up and nothing leaves loopback.
It checks each request, and passes it on to the tests' S3 server.
"""

import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.s3 import BUCKET, KEY, SECRET
from tests.support.s3_proxy import Reply, refusal

DIRECTORY_BUCKET = "runs--use1-az4--x-s3"
ACCESS_POINTS = [
    "arn:aws:s3:us-west-2:123456789012:accesspoint/runs",
    "arn:aws:s3:us-east-1:123456789012:accesspoint:runs",
]
_SESSION = (
    "<CreateSessionResult><Credentials><AccessKeyId>session</AccessKeyId>"
    "<SecretAccessKey>secret</SecretAccessKey><SessionToken>token</SessionToken>"
    "<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
)
_PASSED_ON = re.compile(r"range|if-|content-md5|x-amz-(checksum|copy-source)", re.I)


class Amazon(ThreadingHTTPServer):
    """`bucket` is another name for the tests' bucket. `refused` has the rules that were broken."""

    request_queue_size = 128

    def __init__(self, s3, bucket):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.s3, self.bucket, self.refused = s3, bucket, []
        here = f"http://127.0.0.1:{self.server_port}"
        self.options = s3.options | {
            "endpoint_url": f"http://localhost:{self.server_port}",
            "config_kwargs": {"proxies": {"http": here, "https": here}},
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def name_for(self, url):
        return url.replace(BUCKET, self.bucket, 1)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def relay(self):
        url = urlsplit(self.path)
        self.key = url.path.removeprefix(f"/{DIRECTORY_BUCKET}").lstrip("/")
        self.query = dict(parse_qsl(url.query, True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_directory = self.server.bucket == DIRECTORY_BUCKET
        if broken := self.directory_rule() if is_directory else self.access_point_rule(url):
            self.server.refused.append(broken)
            self.answer(refusal(400, "InvalidRequest"))
        elif "session" in self.query:
            self.answer(Reply(200, _SESSION))
        elif is_directory and self.command == "GET" and not self.key:
            self.answer(self.uploads() if "uploads" in self.query else self.objects())
        else:
            self.pass_on()

    def access_point_rule(self, url):
        source = unquote(self.headers.get("x-amz-copy-source", ""))
        if not url.hostname.startswith("runs-123456789012."):
            return "the host names the access point"
        if source and not source.startswith(f"{self.server.bucket}/object/"):
            return "a source is named by its ARN"
        return None

    def directory_rule(self):
        if self.query.get("prefix", "")[-1:] not in ("", "/"):
            return "a prefix ends in a slash"
        if "upload-id-marker" in self.query or "start-after" in self.query:
            return "a listing has no order to resume in"
        if self.command == "PUT" and "Content-MD5" in self.headers:
            return "there is no MD5"
        return None

    def objects(self):
        """Backwards, two at a time."""
        fields = {"Prefix": self.query["prefix"], "Delimiter": self.query.get("delimiter", "")}
        found = self.server.s3.client.list_objects_v2(Bucket=BUCKET, **fields)
        entries = [f"<Contents><Key>{o['Key']}</Key></Contents>" for o in found.get("Contents", ())]
        entries += [
            f"<CommonPrefixes><Prefix>{folder['Prefix']}</Prefix></CommonPrefixes>"
            for folder in found.get("CommonPrefixes", ())
        ]
        return _page(entries, self.query.get("continuation-token"), "NextContinuationToken")

    def uploads(self):
        found = self.server.s3.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        entries = [
            f"<Upload><Key>{upload['Key']}</Key><UploadId>{upload['UploadId']}</UploadId></Upload>"
            for upload in found
            if upload["Key"].startswith(self.query["prefix"])
        ]
        return _page(entries, self.query.get("key-marker"), "NextKeyMarker")

    def pass_on(self):
        headers = {name: value for name, value in self.headers.items() if _PASSED_ON.match(name)}
        if source := unquote(headers.get("x-amz-copy-source", "")):
            key = source.removeprefix(f"{self.server.bucket}/").removeprefix("object/")
            headers["x-amz-copy-source"] = quote(f"{BUCKET}/{key}")
        path = f"/{BUCKET}/{self.key}?{urlencode(self.query, quote_via=quote)}"
        endpoint = self.server.s3.options["endpoint_url"]
        request = AWSRequest(self.command, endpoint + path, headers, self.body)
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.s3.port, timeout=60)
        upstream.request(self.command, path, self.body, dict(request.headers))
        with upstream.getresponse() as response:
            content = response.read()
        upstream.close()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def answer(self, reply):
        self.send_response_only(reply.status)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body.encode())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def _page(entries, marker, marker_name):
    left = sorted((e for e in entries if not marker or e.encode().hex() < marker), reverse=True)
    more = "<IsTruncated>false</IsTruncated>"
    if len(left) > 2:
        following = f"<{marker_name}>{left[1].encode().hex()}</{marker_name}>"
        more = f"<IsTruncated>true</IsTruncated>{following}"
    return Reply(200, f"<Result>{more}{''.join(left[:2])}</Result>")
