"""On a two-node Ray cluster on this machine, in a process of its own: Ray starts many more."""

import importlib.util
import json
import socket
import tempfile

import numpy as np
import pytest

from tests.models import dense_answer, script
from tests.oracle import export, floats

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
JOB = """
import json, os, pathlib, socket, subprocess, sys, time, urllib.request
import numpy as np, ray
from ray import serve
from ray.cluster_utils import Cluster
from predictor import AnalysisConfig
from predictor.distributed import BatchPredictor, ship

dense, detector, marker, port = sys.argv[1:]
node = {"num_cpus": 3, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=node)
cluster.add_node(**node)
ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)

class DiesOnce(BatchPredictor):
    def __call__(self, batch):
        if 100 in batch["id"] and not os.path.exists(marker):
            pathlib.Path(marker).touch()
            os.kill(os.getpid(), 9)
        assert "paddle" not in sys.modules
        return super().__call__(batch)

def run(model, rows, callable):
    data = ray.data.range(rows, override_num_blocks=8)
    data = data.map(lambda row: row | {"features": np.float32([row["id"], 1, -1, row["id"] % 2])})
    arguments = {"shipment": ray.put(ship(AnalysisConfig(model))), "columns": {"x0": "features"}, "keep": ["id"]}
    pool = ray.data.ActorPoolStrategy(size=2)
    found = data.map_batches(callable, fn_constructor_kwargs=arguments, batch_size=16, compute=pool, num_cpus=2)
    found = found.take_all()
    return sorted((int(row["id"]), row["fetch_name_0"].tolist()) for row in found)

DRIVER = f'''
import ray
from ray import serve
from predictor import AnalysisConfig
from predictor.distributed import deployment
ray.init(address={cluster.address!r}, _node_ip_address="127.0.0.1", log_to_driver=False)
serve.run(deployment({{"m": AnalysisConfig({dense!r})}}, health_check_period_s=0.5))
'''

def served():
    body = {"inputs": [{"name": "x0", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    for _ in range(120):
        try:
            url = f"http://127.0.0.1:{port}/v2/models/m/infer"
            return json.load(urllib.request.urlopen(url, json.dumps(body).encode(), 30))
        except urllib.error.HTTPError:
            time.sleep(0.5)

try:
    found = {"dense": run(dense, 200, DiesOnce), "detector": run(detector, 16, BatchPredictor)}
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)}, proxy_location="HeadOnly")
    subprocess.run([sys.executable, "-c", DRIVER], check=True)
    (replica,) = [x for x in ray.util.list_named_actors(all_namespaces=True) if "SERVE_REPLICA" in x["name"]]
    ray.kill(ray.get_actor(**replica))
    served()
    silent = [socket.create_connection(("127.0.0.1", int(port))) for _ in range(20)]
    for connection in silent:
        connection.sendall(b"POST /v2/models/m/infer HTTP/1.1\\r\\nHost: x\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n")
    found["served"] = served()
    for connection in silent:
        connection.close()
    print("RESULT" + json.dumps(found))
finally:
    serve.shutdown()
    ray.shutdown()
    cluster.shutdown()
"""


def test_a_job_loses_no_row_to_a_killed_worker_and_a_deployment_outlives_its_driver(dense, tmp_path):
    detector = export(tmp_path, lambda x: x[x > 0], floats(2, 4))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths have a limit on their length.
        env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": short}
        found = json.loads(
            script(JOB, dense, detector, tmp_path / "died", port, env=env).split("RESULT")[1].splitlines()[0]
        )
    features = np.float32([[n, 1, -1, n % 2] for n in range(200)])
    assert (tmp_path / "died").exists()
    assert [number for number, _ in found["dense"]] == list(range(200))
    np.testing.assert_allclose([row for _, row in found["dense"]], dense_answer(features), atol=1e-3)
    assert [row for _, row in found["detector"]] == [x[x > 0].tolist() for x in features[:16]]
    np.testing.assert_allclose(found["served"]["outputs"][0]["data"], dense_answer(np.arange(1, 5)), atol=1e-5)
