"""How little is fetched, what is kept, and indexes that misbehave or ask for credentials."""

import os
import ssl
import subprocess
import sys

import msgspec
import pytest

import gpubin
from gpubin.analysis.find.wheels import WheelRecord
from gpubin.packages.index.settings import configured
from gpubin.toolchain.cache.store import read_entry
from tests.support import tools
from tests.support.cli import pick, run
from tests.support.publishing import answered, for_gpus, found, noise

SECRET = "s3cr3t-t0ken"


def two_versions(index, padding=3_000_000):
    """Only the older works on a P100."""
    own = (("1.0", (60, 80)), ("2.0", (80, 90)))
    return [index.publish(f"net=={version}", for_gpus(*sms) | {"data": noise(padding)}) for version, sms in own]


def test_a_rejected_version_costs_a_tenth_and_the_answer_is_fetched_once(index):
    old, new = two_versions(index)
    _, _, rows = answered("find", "net", "--gpu=p100")
    assert pick(rows, "sampled") == [True, False]
    assert index.sent[new] < index.size_of(new) / 10
    assert index.sent[old] == index.size_of(old)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_second_question_fetches_no_wheel_and_none_is_kept(ranges, index, tmp_path):
    index.ranges = ranges
    names = two_versions(index)
    assert found("net", "p100") == (0, "1.0")
    assert all(index.sent[name] <= index.size_of(name) for name in names)
    index.sent.clear()
    assert (found("net", "1080ti", "--driver=535"), found("net", "v100")) == ((0, "1.0"), (1, None))
    assert run("check", "net==1.0", "--gpu=a100").code == 0
    assert index.sent_of_wheels() == {}
    assert gpubin.cache().bytes < 100_000
    assert found("net", "p100", "--no-cache") == (0, "1.0") and index.sent_of_wheels()


@pytest.mark.parametrize("hashes", [True, False])
def test_other_bytes_under_the_same_name_are_read_again(hashes, index):
    index.hashes = hashes
    name = index.publish("net==1.0", for_gpus(60) | {"data": noise(3_000_000)})
    assert found("net", "p100") == (0, "1.0")
    index.sent.clear()
    assert found("net", "p100") == (0, "1.0") and index.sent[name] < 50_000
    index.publish("net==1.0", for_gpus(80) | {"data": noise(3_000_000)})
    assert found("net", "p100") == (1, None)


def test_a_damaged_an_unwritable_or_another_codes_cache_costs_only_time(index, tmp_path, monkeypatch):
    old, _ = two_versions(index)

    def fetches_again():
        index.sent.clear()
        assert found("net", "p100") == (0, "1.0")
        return index.sent[old] > 0

    assert (fetches_again(), fetches_again()) == (True, False)
    for entry in gpubin.cache().rows:
        os.truncate(entry.path, entry.bytes - 1)
    assert (fetches_again(), fetches_again()) == (True, False)
    monkeypatch.setattr("gpubin.toolchain.cache.store._own_code", lambda: "a later gpubin")
    assert fetches_again()
    assert gpubin.cache(clear=True).rows == []
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUBIN_CACHE_DIR", str(tmp_path / "file"))
    assert fetches_again()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("faults", [[503, 500], [429], ["redirect"], ["cut"], [None, None, "cut"], ["hang"], [416]])
def test_what_passes_is_tried_again(faults, ranges, start, monkeypatch):
    monkeypatch.setenv("PIP_TIMEOUT", "1" if "hang" in faults else "60")
    index = start(ranges=ranges)
    old, _ = two_versions(index)
    index.faults[old] += faults
    index.faults["net"] += [fault for fault in faults if fault in (503, "redirect")]
    assert found("net", "p100", "-i", index.url) == (0, "1.0")
    assert not ranges or 416 in faults or (index.sent[old] == index.size_of(old) and not index.faults[old])


def test_a_download_that_is_cut_again_and_again_goes_on_from_where_it_was(index):
    old, _ = two_versions(index)
    index.faults[old] += ["cut"] * 8
    assert found("net", "p100") == (0, "1.0")
    assert index.sent[old] == index.size_of(old)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(500, "500 Internal Server Error (3 tries)"), (404, "404 Not Found"), ("redirect", "redirects without end")],
)
def test_a_version_that_cannot_be_read_does_not_fail(fault, reason, index):
    _, new = two_versions(index)
    index.faults[new] += [fault] * 1000
    status, summary, rows = answered("find", "net", "--gpu=a100")
    assert (status, summary["version"], pick(rows, "verdict")) == (3, "1.0", ["unknown", "native"])
    assert reason in rows[0]["reason"] and new in rows[0]["reason"]
    assert "2.0, not read" in run("find", "net", "--gpu=a100").out
    assert found("net", "h100") == (3, None)
    assert run("check", "net==2.0", "--gpu=a100").code == 3
    index.faults.clear()
    assert found("net", "h100") == (0, "2.0")


def test_bytes_that_lack_the_indexs_hash_are_neither_judged_nor_kept(start):
    index = start(ranges=False, metadata=True)
    name = index.publish("net==1.0", for_gpus(80))
    index.faults[name].append("corrupt")
    status, _, [row] = answered("find", "net", "--gpu=a100", "-i", index.url)
    assert (status, row["verdict"]) == (3, "unknown")
    assert "sha256" in row["reason"] or "not a sound wheel" in row["reason"]
    assert found("net", "a100", "-i", index.url) == (0, "1.0")


def test_a_sound_wheel_with_another_hash(index, monkeypatch):
    index.publish("net==1.0", for_gpus(80))
    monkeypatch.setattr("tests.support.index._sha256", lambda *_: "0" * 64)
    status, _, [row] = answered("find", "net", "--gpu=a100")
    assert status == 3 and "does not have the sha256" in row["reason"]


@pytest.mark.parametrize("data", [b"", b"<html>Sign in</html>", b"PK\x05\x06" + bytes(18)])
def test_a_file_that_is_no_wheel(data, start):
    index = start()
    index.publish("net==1.0", for_gpus(80))
    (index.folder / "net-2.0-py3-none-any.whl").write_bytes(data)
    assert found("net", "a100", "-i", index.url) == (3, "1.0")


def test_an_index_that_is_down_is_not_an_empty_one(index, start):
    index.publish("net==1.0", for_gpus(80), "helper")
    index.publish("helper==1.0")
    index.faults["helper"] += [503] * 3
    assert pick(answered("find", "net", "--gpu=a100")[2], "cause") == ["unread"]
    other = start()
    other.faults["net"] += [503] * 3
    result = run("find", "net", "--gpu=a100", "--extra-index-url", other.url)
    assert (result.code, result.out) == (3, "")
    assert f"127.0.0.1:{other.server_port}: it answers 503" in result.err
    other.faults["net"] += [403]
    assert found("net", "a100", "--extra-index-url", other.url) == (0, "1.0")


def with_login(index, login=f"me:{SECRET}"):
    return index.url.replace("//", f"//{login}@")


@pytest.mark.parametrize("way", ["flag", "variable", "file", "netrc", "requirements"])
def test_credentials_are_used_and_never_shown_or_kept(way, start, tmp_path, monkeypatch):
    index, flags = start(login=f"me:{SECRET}"), []
    _, new = two_versions(index)
    index.faults[new] += [500] * 1000
    if way == "flag":
        flags = ["--index-url", with_login(index)]
    elif way == "variable":
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", with_login(index))
    elif way == "file":
        (tmp_path / "pip.conf").write_text(f"[global]\nextra-index-url =\n  {with_login(index)}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    elif way == "netrc":
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}\n")
        flags = ["--index-url", index.url]
    monkeypatch.setenv("TOKEN", SECRET)
    (tmp_path / "r.txt").write_text(f"-i {with_login(index, 'me:${TOKEN}')}\n" * (way == "requirements") + "net<2\n")
    results = [run("check", "-r", "r.txt", "--gpu=h100", *flags, form) for form in ("--all", "--format=json")]
    assert [result.code for result in results] == [1, 1]
    if way != "requirements":
        results += [run("find", "net", "--gpu=p100", *flags, form) for form in ("--all", "--format=json")]
        assert "net==1.0" in results[-1].out
    kept = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*.entry"))
    assert kept and SECRET not in repr([results, kept])


@pytest.mark.parametrize("login", [f"me:{SECRET}", SECRET, f"me:a/{SECRET}", f"me:a@{SECRET}", f"me:a#{SECRET}"])
def test_wrong_credentials(login, start):
    index = start(login="me:right")
    result = run("find", "net", "--gpu=a100", "-i", with_login(index, login))
    assert result.code in (2, 3) and len(result.err.splitlines()) == 1 and SECRET not in result.err
    assert "401" in result.err or "escape" in result.err


def test_credentials_do_not_follow_a_redirect_to_another_server(start):
    private, storage = start(login=f"me:{SECRET}"), start()
    for own in (private, storage):
        name = own.publish("net==1.0", for_gpus(80))
    private.faults[name] += [f"{storage.root}/files/{name}?signature={SECRET}"] * 100
    assert found("net", "a100", "-i", with_login(private)) == (0, "1.0")
    assert storage.requests and not any("Authorization" in headers for _, headers in storage.requests)


@pytest.mark.parametrize("variable", ["PIP_PROXY", "http_proxy"])
def test_a_proxy(variable, start, monkeypatch):
    hidden, proxy = start(), start()
    proxy.publish("net==1.0", for_gpus(80))
    monkeypatch.setenv(variable, proxy.root)
    assert found("net", "a100", "-i", hidden.url) == (0, "1.0")
    assert not hidden.requests and all(path.startswith(hidden.root) for path, _ in proxy.requests)


def test_certificates(start, tmp_path, monkeypatch):
    subject = ["-subj", "/CN=index", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
    tools.output(tools.need("openssl"), "req", "-x509", *key, *subject, "-out", "cert.pem", cwd=tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    index = start(tls=context)
    index.publish("net==1.0", for_gpus(80))
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    result = run("find", "net", "--gpu=a100")
    assert result.code == 3 and "PIP_CERT" in result.err
    with monkeypatch.context() as own:
        own.setenv("PIP_TRUSTED_HOST", "127.0.0.1")
        assert found("net", "a100") == (0, "1.0")
    monkeypatch.setenv("PIP_CERT", "cert.pem")
    assert found("net", "a100") == (0, "1.0")

    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations("cert.pem")
    assert run("find", "net", "--gpu=a100").code == 3
    (tmp_path / "both.pem").write_text((tmp_path / "key.pem").read_text() + (tmp_path / "cert.pem").read_text())
    monkeypatch.setenv("PIP_CLIENT_CERT", "both.pem")
    assert found("net", "a100") == (0, "1.0")
    monkeypatch.setenv("PIP_CERT", "typo.pem")
    assert "typo.pem: cannot use this certificate" in run("find", "net", "--gpu=a100").err


def test_an_index_without_tls_is_refused_before_any_request(start, monkeypatch):
    proxy = start()
    monkeypatch.setenv("PIP_PROXY", proxy.root)
    result = run("find", "net", "--gpu=a100", "-i", "http://index.invalid/simple")
    assert (result.code, proxy.requests) == (2, []) and "PIP_TRUSTED_HOST" in result.err


def test_a_folder_of_wheels(start, monkeypatch):
    shelf = start()
    two_versions(shelf)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_INDEX_URL", shelf.url)
    monkeypatch.setenv("PIP_FIND_LINKS", str(shelf.folder))
    assert (found("net", "p100"), shelf.requests) == ((0, "1.0"), [])
    assert len(list(shelf.folder.iterdir())) == 2


@pytest.mark.parametrize("named", [None, "named.conf", "absent.conf"])
def test_settings_are_those_that_pip_installs_with(named, tmp_path, monkeypatch):
    files = {
        "system/pip/pip.conf": "[global]\nindex-url=system\nretries=1\ntimeout=1\n[install]\nproxy=system\n",
        "home/.pip/pip.conf": "[global]\nindex_url=old\nretries=2\n",
        "home/.config/pip/pip.conf": "[global]\nindex-url=user\nproxy=user\ncert=user\n[download]\ncert=no\n",
        "named.conf": "[global]\ncert=named\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("PIP_INDEX_URL", "PIP_RETRIES", "PIP_CONFIG_FILE", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    variables = {"HOME": tmp_path / "home", "XDG_CONFIG_DIRS": tmp_path / "system", "PIP_DEFAULT_TIMEOUT": 7}
    for name, value in (variables | ({"PIP_CONFIG_FILE": tmp_path / named} if named else {})).items():
        monkeypatch.setenv(name, str(value))
    program = """from pip._internal.commands import create_command
own, _ = create_command("install").parse_args([])
print(own.index_url, own.retries, int(own.timeout), own.proxy, own.cert)"""
    theirs = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    ours = configured(sys.prefix)
    assert [ours.get(name, "None") for name in ("index-url", "retries", "timeout", "proxy", "cert")] == theirs


def test_a_refusal_is_told_and_fails_nothing(index, start):
    index.publish("net==1.0", for_gpus(80))
    index.publish("net==2.0", for_gpus(80, 90), "helper")
    index.faults["helper"] += [403]
    assert found("net", "a100") == (3, "1.0")
    other = start()
    other.faults["net"] += [403]
    result = run("find", "net<2", "--gpu=h100", "--extra-index-url", other.url)
    assert result.code == 3 and "refuses to list net (403)" in result.err


@pytest.mark.parametrize(
    "place", ["127.0.0.1:1/simple", f"me:{SECRET}@127.0.0.1/x", "./typo", "file://x/y", "http://[::1/x"]
)
def test_an_index_that_is_no_address(place, index):
    result = run("find", "net", "--gpu=a100", "--extra-index-url", place)
    assert (result.code, index.requests) == (2, []) and SECRET not in result.err


@pytest.mark.parametrize("page", ["[]", "{", '{"files": [{"url": "net-1-py3-none-any.whl", "requires-python": 3.8}]}'])
def test_a_page_that_cannot_be_read(page, start):
    index = start("json")
    index.page = lambda _: page
    result = run("find", "net", "--gpu=a100", "-i", index.url)
    assert result.code == 3 and "its list of files cannot be read" in result.err


def test_a_wheel_by_its_address_with_a_password(start, tmp_path):
    index = start(login=f"me:{SECRET}")
    name = index.publish("net==1.0+cu118", for_gpus(80))
    address = with_login(index).replace("/simple", f"/files/{name.replace('+', '%2B')}")
    for word in (address, f"{address}?token={SECRET}", f"net@{address}", f"net @ {address}"):
        (tmp_path / "r.txt").write_text(word)
        results = [run("check", *words, "--gpu=a100", "--all") for words in ([word], ["-r", "r.txt"])]
        assert [result.code for result in results] == [0, 0] and SECRET not in repr(results)
    for words in (["check", with_login(index)], ["find", "net", "--index", with_login(index)], ["find", address]):
        assert (result := run(*words, "--gpu=a100")).code == 2 and SECRET not in result.err
    assert "put them back" in run("find", "net", "--gpu=a100", "-i", with_login(index)).err


def test_a_large_wheel_is_read_in_a_process_of_its_own(index, monkeypatch):
    two_versions(index)
    monkeypatch.setattr("gpubin.analysis.find.wheels._WORTH_A_PROCESS", 0)
    monkeypatch.setattr("gpubin.analysis.find.wheels.Inventory", None)
    assert found("net", "p100") == (0, "1.0")


def test_a_wheel_that_came_whole_is_kept_in_mind_although_another_decided(start):
    index = start(ranges=False)
    index.publish("net==1.0", for_gpus(60, 80), "kernels")
    index.publish("kernels==1.0", for_gpus(80))
    assert found("kernels", "p100", "-i", index.url) == found("net", "p100", "-i", index.url) == (1, None)
    index.sent.clear()
    assert (found("net", "a100", "-i", index.url), index.sent_of_wheels()) == ((0, "1.0"), {})


def test_a_password_in_a_wheels_requirements_is_not_kept(index, start, tmp_path):
    private = start(login=f"me:{SECRET}")
    address = with_login(private).replace("/simple", f"/files/{private.publish('kernels==1.0', for_gpus(80))}")
    index.publish("net==1.0", {}, f"kernels @ {address}")
    assert found("net", "a100") == found("net", "a100") == (0, "1.0")
    entries = [read_entry(row.path) for row in gpubin.cache().rows]
    wheels = [
        msgspec.msgpack.decode(one.code, type=WheelRecord) for one in entries if one.record.settings.target == "records"
    ]
    texts = [member.part().kept_text() for wheel in wheels for member in wheel.members]
    assert "kernels @ http://127" in repr(texts) and SECRET not in repr([entries, texts])


def test_a_server_cannot_list_a_file_of_this_machine(start):
    index, local = start(), start()
    wheel = local.folder / local.publish("net==1.0", for_gpus(80))
    index.page = lambda _: f'<a href="{wheel.as_uri()}">net</a>'
    assert "no index has net" in run("find", "net", "--gpu=a100", "-i", index.url).err
