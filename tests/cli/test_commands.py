"""The commands that warm, list, clear and examine."""

import json

import tilekit


def test_the_warm_and_cache_commands(project, python):
    def tilekit_command(*arguments, **options):
        return python("-m", "tilekit", *arguments, XDG_CACHE_HOME=project / "xdg", **options)

    assert (
        "2 warm, 0 failed" in tilekit_command("warm", "manifest-v1.json", "--target=sm_90").stdout
    )
    assert tilekit_command("cache", "list").stdout.count("sm_90   scale") == 2
    (project / "xdg/tilekit/notes.txt").touch()
    assert "Removed 2" in tilekit_command("cache", "clear").stdout
    assert [path.name for path in (project / "xdg/tilekit").iterdir()] == ["notes.txt"]
    failed = tilekit_command("warm", "missing.json", "--target=sm_90", check=False)
    assert failed.returncode == 2 and failed.stderr.startswith("tilekit: Cannot read")


def test_doctor(python, tmp_path):
    facts = json.loads(python("-m", "tilekit", "doctor", "--json", XDG_CACHE_HOME=tmp_path).stdout)
    assert facts["reference_launch"]["ok"] and "sm_90" in facts["tileiras"]["architectures"]
    assert facts["gpu_launch"]["ok"] == facts["gpu"]["usable"] == bool(tilekit.gpu_status())
    assert not list(tmp_path.iterdir())
    assert (
        "no executable file" in python("-m", "tilekit", "doctor", CUTILE_TILEIRAS_PATH="/x").stdout
    )
