"""An agent fetches a sweep's upload once."""

import pytest

from reconciler.client import recent_uploads
from reconciler.client.recent_uploads import RecentUploads
from reconciler.wire.outage import Outage


class Server:
    def __init__(self):
        self.asked, self.is_cut = [], False
        self.uploads = RecentUploads(self._fetch)

    def _fetch(self, project, digest):
        self.asked.append(f"{project}/{digest}")
        yield project.encode()
        if self.is_cut:
            raise Outage("cut")
        yield digest.encode()

    def read(self, name):
        return b"/".join(self.uploads.archive(*name.split("/"))).decode()


def test_each_projects_upload_is_fetched_once_while_it_is_among_the_last_few():
    server, names = Server(), ["a/1", "b/1", "a/1", "a/2", "a/3", "a/4", "a/1", "b/1"]
    assert list(map(server.read, names)) == names
    assert server.asked == ["a/1", "b/1", "a/2", "a/3", "a/4", "b/1"]


def test_one_that_is_cut_short_given_up_or_large_is_not_kept(monkeypatch):
    server = Server()
    server.is_cut = True
    with pytest.raises(Outage):
        server.read("a/1")
    server.is_cut = False
    next(archive := server.uploads.archive("a", "1"))
    archive.close()
    monkeypatch.setattr(recent_uploads, "LARGEST", 1)
    assert [server.read("a/1"), server.read("a/1")] == ["a/1"] * 2
    assert len(server.asked) == 4
