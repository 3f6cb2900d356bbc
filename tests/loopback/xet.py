"""Hugging Face with Xet's routes. The client learns the storage's address from the token route, and it is this server.

A xorb is a run of compressed chunks. A shard lists, for each file, the chunks of xorbs that make it up.
"""

import io
import struct
import time
from typing import ClassVar

import pyarrow

from loopback.huggingface import API, HuggingFace
from loopback.server import RefusalError, sha256

ACCESS_TOKEN = "xet-LoopbackAccess89"
RECORD = 48
LZ4, GROUPED_LZ4 = 1, 2
HAS_VERIFICATION = 1 << 31


class HuggingFaceWithXet(HuggingFace):
    # Without the LFS routes, so that no file can arrive that way unnoticed.
    routes: ClassVar = {route: name for route, name in HuggingFace.routes.items() if name not in ("batch", "put_blob")}
    routes |= {
        f"GET {API}/xet-(read|write)-token/(.+)": "xet_token",
        "POST /v1/xorbs/default/(.+)": "put_xorb",
        "POST /v1/shards": "put_shard",
        "GET /v1/reconstructions/(.+)": "reconstruction",
        "GET /xorbs/(.+)": "get_xorb",
    }

    def __init__(self):
        super().__init__()
        self.xorbs, self.terms, self.xet_hashes = {}, {}, {}

    def xet_token(self, request, kind, repo_id, access, revision):
        self.open(request, kind, repo_id, writing=access == "write").sha(revision)
        expiry = int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": self.url, "X-Xet-Access-Token": ACCESS_TOKEN, "X-Xet-Token-Expiration": expiry}
        return {"casUrl": self.url, "accessToken": ACCESS_TOKEN, "exp": expiry}, headers

    def put_xorb(self, request, name):
        _authenticate(request)
        stream, self.xorbs[name] = io.BytesIO(request.body), []
        while header := stream.read(8):
            self.xorbs[name].append(header + stream.read(int.from_bytes(header[1:4], "little")))
        return {"was_inserted": True}

    def put_shard(self, request):
        _authenticate(request)
        stream = io.BytesIO(request.body[RECORD:])
        while not (header := stream.read(RECORD)).startswith(b"\xff" * 32):
            name, flags, count = struct.unpack("<32sII8x", header)
            entries = [struct.unpack("<32s4xIII", stream.read(RECORD)) for _ in range(count)]
            terms = [(_hex(xorb), size, start, end) for xorb, size, start, end in entries]
            stream.read(RECORD * count if flags & HAS_VERIFICATION else 0)
            oid = _hex(stream.read(RECORD)[:32])
            if not all(xorb in self.xorbs for xorb, *_ in terms):
                raise RefusalError(400, "the xorb was never uploaded")
            body = b"".join(_unpack(chunk) for xorb, _, start, end in terms for chunk in self.xorbs[xorb][start:end])
            if sha256(body) != oid:
                raise RefusalError(400, "the file has another hash")
            self.blobs[oid], self.xet_hashes[oid], self.terms[_hex(name)] = body, _hex(name), terms
        return {"result": 1}

    def download(self, request, dataset, repo_id, revision, name):
        body, headers = super().download(request, dataset, repo_id, revision, name)
        if xet_hash := self.xet_hashes.get(headers["ETag"].strip('"')):
            route = f"{self.url}/api/{'datasets' if dataset else 'models'}/{repo_id}/xet-read-token/{revision}"
            headers |= {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": route}
        return body, headers

    def reconstruction(self, request, name):
        _authenticate(request)
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):  # these files fit in the first range
            raise RefusalError(416, "past the end")
        terms, sources = [], {}
        for xorb, size, start, end in self.terms[name]:
            chunks, offset = {"start": start, "end": end}, sum(map(len, self.xorbs[xorb][:start]))
            span = {"start": offset, "end": offset + sum(map(len, self.xorbs[xorb][start:end])) - 1}
            terms.append({"hash": xorb, "unpacked_length": size, "range": chunks})
            sources.setdefault(xorb, []).append({"range": chunks, "url": f"{self.url}/xorbs/{xorb}", "url_range": span})
        return {"offset_into_first_range": 0, "terms": terms, "fetch_info": sources}

    def get_xorb(self, request, name):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return b"".join(self.xorbs[name])[first : last + 1]


def _authenticate(request):
    if request.headers.get_all("Authorization") != [f"Bearer {ACCESS_TOKEN}"]:
        raise RefusalError(401, "the storage takes only its own token")


def _hex(digest):
    """Xet writes a hash as four little-endian words."""
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


def _unpack(chunk):
    scheme, size, data = chunk[4], int.from_bytes(chunk[5:8], "little"), chunk[8:]
    if scheme in (LZ4, GROUPED_LZ4):
        data = pyarrow.decompress(data, size, codec="lz4", asbytes=True)
    if scheme != GROUPED_LZ4:
        return data
    groups, whole = io.BytesIO(data), bytearray(size)
    for start in range(4):  # every fourth byte was grouped, so that a float's exponents compress
        whole[start::4] = groups.read(len(range(start, size, 4)))
    return bytes(whole)
