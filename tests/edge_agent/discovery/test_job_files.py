import pytest

from edge_agent.discovery.job_files import read_job_file
from tests.edge_agent.collectors.ticks import write_tree


def test_links_are_followed_inside_the_container(tmp_path):
    write_tree(tmp_path, {"run/account/..2026/namespace": "team-a", "var/empty": ""})
    (tmp_path / "var/run").symlink_to("/run")
    (tmp_path / "var/up").symlink_to("../../../run")
    (tmp_path / "run/account/..data").symlink_to("..2026")
    (tmp_path / "run/account/namespace").symlink_to("..data/namespace")
    for folder in ("run", "var/run", "var/up"):
        assert read_job_file(str(tmp_path), f"{folder}/account/namespace") == "team-a"


@pytest.mark.parametrize("target", ["{outside}/private", "../../private", "hostname", "/etc"])
def test_a_link_never_leads_to_the_agents_own_files(tmp_path, target):
    write_tree(tmp_path, {"private": "token", "root/etc/empty": ""})
    (tmp_path / "root/etc/hostname").symlink_to(target.format(outside=tmp_path))
    assert read_job_file(str(tmp_path / "root"), "etc/hostname") == ""
