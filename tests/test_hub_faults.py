"""Slow, silent, throttling and refusing hubs, through their real clients and over Xet too."""

import email.utils
import random
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass

import pytest

import loopback
from ftswift_hub import HubRefusedError, HubUnreachableError, Repo, RepoUnavailableError, open_hub
from ftswift_hub.progress import ProgressClock
from ftswift_hub.upload_queue import Target, UploadQueue
from ftswift_hub.upload_worker import UploadWorker, wait_for_uploads
from loopback import Fault
from test_upload_queue import COMMIT, UPLOAD, every_transfer, until

NAME, WEIGHTS = "model.safetensors", b"\0" + random.Random(0).randbytes(2 * 2**20)
XET_TOKEN, SHARDS = "GET .*/xet-write-token/", "POST /v1/shards"
ALWAYS = float("inf")


@pytest.fixture
def commit(tmp_path):
    def run(hub, progress=lambda *news: None, weights=WEIGHTS):
        hub.seed("me/x", {})
        (tmp_path / NAME).write_bytes(weights)
        open_hub(hub.name).commit(Repo(hub.name, "me/x"), {NAME: tmp_path / NAME}, (), "Test", progress)

    return run


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Queues the weights, and returns a worker that takes `stall` seconds of silence for a hang."""
    workers = []

    def make(hub, timeout=120, stall=60, weights=WEIGHTS):
        monkeypatch.setattr("ftswift_hub.upload_worker.MAX_STALL_SECONDS", stall)
        upload_queue = UploadQueue.open(tmp_path, Target(Repo(hub.name, "me/x")))
        upload_queue.add({NAME: weights}, "Step 1", places=())
        workers.append(UploadWorker(upload_queue, hub.token, timeout))
        return workers[-1]

    yield make
    for each in workers:
        each.stop()


@pytest.fixture
def forever():
    """A call that returns when the test is over."""
    over = threading.Event()
    yield over.wait
    over.set()


@dataclass
class FakeTime:
    now: float = 0.0

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def fake_time(monkeypatch):
    """Stands in for the time that `--push_timeout` is measured in."""
    fake = FakeTime()
    monkeypatch.setattr("ftswift_hub.progress.monotonic", lambda: fake.now)
    return fake


@every_transfer
def test_bytes_are_reported_while_a_slow_hub_is_still_reading(hub, commit):
    reports, seen_midway = [], []

    def wait_for_a_report():
        until(lambda: any(stage == "sent" and amount for stage, _, amount in reports))
        seen_midway.append(True)

    hub.faults.append(Fault(UPLOAD, midway=wait_for_a_report))

    commit(hub, lambda *news: reports.append(news))

    assert seen_midway
    assert reports[-2] == ("sent", NAME, len(WEIGHTS))
    assert reports[-1][::2] == ("storing", len(WEIGHTS))


@pytest.mark.slow
def test_an_upload_on_a_slow_link_outlasts_the_limit_for_silence(xet, worker):
    """Far more than the sockets hold, since the client counts that as sent at once."""
    xet.bytes_per_second, weights = 8e6, b"\0" + random.Random(1).randbytes(40 * 2**20)

    assert wait_for_uploads([worker(xet, stall=4, weights=weights)]) == []

    assert xet.repo("me/x").files()[NAME] == weights
    assert len(xet.sent(UPLOAD)) == 1


@pytest.mark.slow
def test_xets_own_time_limit_does_not_cut_off_a_slow_upload(xet, worker, monkeypatch):
    monkeypatch.setenv("HF_XET_CLIENT_READ_TIMEOUT", "300ms")  # for its 300 s
    xet.faults.append(Fault(UPLOAD, midway=lambda: time.sleep(0.6)))

    assert wait_for_uploads([worker(xet)]) == []

    assert xet.repo("me/x").files()[NAME] == WEIGHTS
    assert len(xet.sent(UPLOAD)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("hub", "silent_on"), [("hf", "/preupload/"), ("ms", "/objects/batch")], indirect=["hub"])
def test_a_restarted_process_does_not_pass_off_old_progress_as_new(hub, silent_on, worker, fake_time, forever):
    """Each process hashes the file, and then hears nothing for 40 s. The sixth would get an answer."""
    hub.faults.append(Fault(silent_on, times=5, before=lambda: (fake_time.advance(40), forever())))

    (failure,) = wait_for_uploads([worker(hub, timeout=60, stall=1)])

    assert "no progress in 60 s" in failure
    assert len(hub.sent(silent_on)) > 1


@pytest.mark.slow
def test_xet_storage_that_never_answers_ends_in_the_timeout(xet, worker, fake_time, forever):
    xet.faults.append(Fault(UPLOAD, times=ALWAYS, before=forever))
    uploader = worker(xet, timeout=60, stall=1)
    threading.Thread(target=lambda: (until(lambda: len(xet.sent(UPLOAD)) > 1), fake_time.advance(61))).start()

    (failure,) = wait_for_uploads([uploader])

    assert "no progress in 60 s (Hugging Face gave no answer in 1 s)" in failure


@pytest.mark.slow
@pytest.mark.parametrize(("hub", "slow_on"), [("ms", "PUT /blobs"), ("xet", SHARDS)], indirect=["hub"])
def test_a_hub_gets_time_to_store_a_large_file(hub, slow_on, worker, fake_time, monkeypatch):
    monkeypatch.setattr("ftswift_hub.progress.BYTES_PER_TIMEOUT", len(WEIGHTS) / 10)  # so it stands for 10 GB
    hub.faults.append(Fault(slow_on, before=lambda: (time.sleep(2.5), fake_time.advance(3000), time.sleep(0.3))))

    assert wait_for_uploads([worker(hub, timeout=300, stall=2)]) == []

    assert len(hub.sent(slow_on)) == 1


@pytest.mark.slow
def test_modelscope_is_not_sent_a_file_again_while_its_client_would_wait(hubs, worker):
    hubs.ms.faults.append(Fault("PUT /blobs", before=lambda: time.sleep(2)))

    assert wait_for_uploads([worker(hubs.ms, stall=1)]) == []

    assert len(hubs.ms.sent("PUT /blobs")) == 1


@pytest.mark.slow
def test_a_file_that_modelscope_never_answers_for_ends_in_the_timeout(hubs, worker, fake_time, forever):
    uploader = worker(hubs.ms, timeout=60)
    hubs.ms.faults.append(
        Fault("PUT /blobs", before=lambda: (until(lambda: uploader.clock.is_storing), fake_time.advance(61), forever()))
    )

    (failure,) = wait_for_uploads([uploader])

    assert "no progress in 60 s (a file was sent in full, and the hub has not answered)" in failure


def attempt(clock, fake_time, positions, seconds_each, push=1):
    """Plays an attempt, and says whether the timeout passed during it."""
    clock.start_attempt(push)
    expired = False
    for position in positions:
        clock.record("sent", NAME, position)
        fake_time.advance(seconds_each)
        expired |= clock.has_expired()
    return expired


def test_sending_a_file_again_may_take_longer_than_the_timeout_but_not_for_ever(fake_time):
    clock = ProgressClock(60)

    expired = [attempt(clock, fake_time, range(1, 100), seconds_each=2) for _ in range(5)]

    assert expired == [False, False, False, False, True]
    assert clock.sent == 99
    clock.restart()  # as the wait at the end of a run does
    assert not attempt(clock, fake_time, range(1, 100), seconds_each=2)


@pytest.mark.parametrize(("further", "expired"), [(2e6, True), (40e6, False)])
def test_what_a_socket_buffers_is_not_progress_over_an_earlier_attempt(further, expired, fake_time):
    clock = ProgressClock(60)
    attempt(clock, fake_time, [30e6], seconds_each=35)

    assert attempt(clock, fake_time, [30e6 + further], seconds_each=35) == expired


def test_the_silences_between_repeats_add_up(fake_time):
    clock, expired = ProgressClock(60), []

    for _ in range(2):
        attempt(clock, fake_time, range(1, 100), seconds_each=0)
        fake_time.advance(35)
        expired.append(clock.has_expired())

    assert expired == [False, True]
    assert not attempt(clock, fake_time, [1], seconds_each=59, push=2)


@pytest.mark.parametrize(("size", "seconds"), [(60e6, 318), (5e9, 1800), (100e9, 3900)])
def test_the_time_to_store_a_file_grows_with_it_up_to_an_hour(size, seconds, fake_time):
    clock = ProgressClock(300)
    clock.record("storing", NAME, size)
    clock.restart()

    fake_time.advance(seconds - 1)
    assert not clock.has_expired()
    fake_time.advance(2)
    assert clock.has_expired()


def test_the_time_to_store_a_file_ends_with_the_attempt(fake_time):
    clock = ProgressClock(300)
    clock.record("storing", NAME, 100e9)

    clock.end_attempt()
    fake_time.advance(301)

    assert clock.has_expired()


@pytest.mark.parametrize(
    ("on", "status", "kind", "shown"),
    [
        (XET_TOKEN, 401, HubRefusedError, "refused the token (storage quota is full)"),
        (XET_TOKEN, 403, HubRefusedError, "refused with HTTP 403 (storage quota is full)"),
        (XET_TOKEN, 503, HubUnreachableError, "answered with HTTP 503 (storage quota is full)"),
        ("POST /v1/xorbs/", 401, HubRefusedError, "refused the token (Unauthorized, from its Xet storage)"),
        ("POST /v1/xorbs/", 403, HubRefusedError, "refused with HTTP 403 (Forbidden, from its Xet storage)"),
        ("POST /v1/xorbs/", 429, HubUnreachableError, "HTTP 429 (Too Many Requests, from its Xet storage)"),
        (SHARDS, 403, HubRefusedError, "refused with HTTP 403 (Forbidden, from its Xet storage)"),
        (SHARDS, 503, HubUnreachableError, "HTTP 503 (Service Unavailable, from its Xet storage)"),
    ],
)
def test_xets_refusals_are_told_from_its_outages(on, status, kind, shown, xet, commit):
    xet.faults.append(Fault(on, ALWAYS, status, message="storage quota is full"))

    with pytest.raises(kind) as failure:
        commit(xet, weights=WEIGHTS[:1000])

    assert shown in str(failure.value)
    assert not xet.sent(COMMIT)


def test_a_download_over_xet_arrives_or_its_refusal_is_named(xet, commit, tmp_path):
    floats = b"".join(b"\0\0%c\x3f" % byte for byte in WEIGHTS[:100_000])  # which Xet compresses
    commit(xet, weights=floats)
    xet.faults.append(Fault("GET /v1/reconstructions/", status=403))

    with pytest.raises(RepoUnavailableError, match=r"does not serve it \(HTTP 403"):
        open_hub("hf").fetch(Repo("hf", "me/x"), [NAME], tmp_path / "fetched")

    assert (open_hub("hf").fetch(Repo("hf", "me/x"), [NAME], tmp_path / "fetched") / NAME).read_bytes() == floats
    assert xet.sent("GET /xorbs/")


@pytest.mark.parametrize(
    ("headers", "pause"),
    [
        ({"RateLimit": '"api";r=0;t=55'}, 56),
        ({"RateLimit": '"api";r=0;t=55', "Retry-After": "90"}, 90),
        ({"RateLimit": '"api";r=400;t=55'}, None),  # another limit was hit
        ({"Retry-After": email.utils.formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "soon"}, None),
    ],
)
def test_a_rate_limit_gives_its_pause_and_its_message(headers, pause, hubs):
    hubs.hf.faults.append(Fault("whoami", status=429, headers=headers, message="128 commits per hour"))

    with pytest.raises(HubUnreachableError, match=r"HTTP 429 \(128 commits per hour\)") as failure:
        open_hub("hf").username()

    assert failure.value.retry_after == pause


@pytest.mark.slow
@pytest.mark.parametrize("on", ["/preupload/", XET_TOKEN, COMMIT])
def test_a_rate_limit_is_shown_even_where_the_client_would_wait_in_silence(on, xet, worker):
    xet.faults.append(Fault(on, status=429, headers={"RateLimit": '"api";r=0;t=200'}, message="500 calls in 5 min"))
    uploader = worker(xet, stall=20)

    uploader.start()
    until(lambda: uploader.last_error)

    assert uploader.last_error == "Hugging Face answered with HTTP 429 (500 calls in 5 min), and asks to wait 201 s"
    assert uploader.upload_queue.status()["error"] == uploader.last_error


@pytest.mark.slow
def test_modelscope_is_reached_with_the_certificates_that_its_client_trusts(hubs, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=loopback"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with loopback.serving(loopback.ModelScope, tls) as hub:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", hub.url)
        with pytest.raises(HubUnreachableError, match="certificate verify failed"):
            open_hub("ms").username()

        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))

        assert open_hub("ms").username() == loopback.USER
