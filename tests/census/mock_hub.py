"""As much of the Hugging Face Hub as downloads need, on loopback, over folders that a test made."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, TOKEN = "someone/model", "made-up-for-this-test"


@contextlib.contextmanager
def serving(commits, refs):
    """`commits` maps hashes to folders, and `refs` names to hashes. Yields an address and a log."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = (
                unquote(urlsplit(self.path).path).partition("/resolve/")[2].partition("/")
            )
            commit = refs.get(revision, revision)
            headers, status, body = {"X-Repo-Commit": commit}, 200, b""
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                headers, status = {"X-Error-Code": "RepoNotFound"}, 401
            elif commit not in commits:
                headers, status = {"X-Error-Code": "RevisionNotFound"}, 404
            elif not (commits[commit] / name).is_file():
                headers["X-Error-Code"], status = "EntryNotFound", 404
            else:
                body = (commits[commit] / name).read_bytes()
                headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
                refs.update(refs.pop("then", {}))  # Someone pushes during the download.
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            downloads.append(name)
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloads
        server.shutdown()


@contextlib.contextmanager
def pointed_at(address):
    """On a rank, which is otherwise offline."""
    import pytest
    from huggingface_hub import constants, file_download, utils

    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        assert file_download.hf_hub_url(NAME, "file").startswith(address)
        utils.disable_progress_bars()
        yield
