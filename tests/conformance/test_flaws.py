"""The suite must fail a broken transport, in the check that is meant for the flaw."""

import json
import re
import subprocess
import sys

# The flaw, the path and the check, and what the check must say.
CASES = {
    "drops-a-run direct exact-bytes": "bytes are wrong after runs of",
    "rounds-up staged exact-bytes": "bytes are wrong after runs of",
    "never-wakes direct exact-bytes": "did not call Setup.wake",
    "done-early direct true-status": "'done' was reported before|bytes are wrong",
    "failed-for-doubt direct true-status": "bytes landed after 'failed'",
    "submit-blocks direct true-status": "stuck for .* in submit",
    "no-cancel staged true-status": "stayed pending after cancel",
    "no-fence direct late-write": "bytes changed after the fence, from a sender that was frozen",
    "no-fence staged late-write": "bytes changed after the fence, from a sender that was frozen",
    "fence-spares-connections direct late-write": "bytes changed after the fence",
    "fence-spares-listener direct late-write": "over a new connection to the fenced descriptor",
    "close-leaves-reads read late-write": "bytes changed after the connection was closed",
    "connect-blocks-others direct first-contact": "connecting while its first contact .* is frozen",
    "peers-take-turns staged first-contact": "while its first contact .* is frozen",
    "dies-with-peer direct peer-death": "crashed with SIGABRT",
    "leaks-thread direct leaks": "sender's threads grew",
    "leaks-descriptor staged leaks": "sender's descriptors grew",
    "leaks-registration direct leaks": "receiver's registrations grew",
    "leaks-mapping direct leaks": "sender's shared mappings grew",
    "leaks-pinned-memory direct leaks": "sender's KiB of pinned memory grew",
    "transport-leaks-descriptor direct leaks": "opening and closing the transport, .*descriptors grew",
    "drops-a-run direct unequal-layouts": "tokens of its cache are wrong when request",
    "drops-a-byte staged embeddings": r"embedding \d+ is wrong",
    "registers-once direct failed-transfer": "a request failed .* registered already",
    "impatient direct slow-peer": "a request failed .* timed out",
    "peers-take-turns direct bad-neighbour": "a request hangs .* beside a frozen receiver",
    "registers-once direct frozen-peer": "a request failed .* registered already",
    "registers-once direct restarted-peer": "a request failed .* registered already",
}
# One process imports torch for all. The cases mostly wait, so several run at once.
PROGRAM = """
import concurrent.futures, json, multiprocessing, sys
from pdfsm.conformance import suite
from pdfsm.conformance.subject import Subject

def problem(case):
    flaw, path, check = case.split()
    mode = "write" if path == "direct" else path
    # These wait out the patience, which is then kept short.
    waits = flaw.startswith(("never", "submit", "no-cancel", "connect", "peers")) or check == "leaks"
    scale = 0.3 if waits else 1
    subject = Subject(transport="flawed", path=path, mode=mode, options={"flaw": flaw}, scale=scale)
    return suite.run_check(check, subject).problem

with concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
    print(json.dumps(dict(zip(sys.argv[1:], pool.map(problem, sys.argv[1:])))))
"""


def test_every_flaw_is_caught_and_every_check_can_fail(environment):
    from pdfsm.conformance.suite import CHECKS

    assert {case.split()[2] for case in CASES} == set(CHECKS)
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *CASES], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    problems = json.loads(result.stdout)
    assert {case: problems[case] for case, text in CASES.items() if not re.search(text, problems[case])} == {}
