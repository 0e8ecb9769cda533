import pdfsm
from pdfsm import FailureReason
from pdfsm.observe.journal import MAX_RECENT_REQUESTS
from tests.cluster import endings, shuffled_pair, succeed, transfer, until
from tests.ops.probes import LOCAL, SHAPE, TOKEN_BYTES
from tests.pools import Pool

SOURCE, DESTINATION = shuffled_pair(1)


def await_story(rank, text, *sides):
    until(lambda: text in rank.story("r")[0].waiting_for, *sides)


def test_it_says_what_each_side_waits_for_at_every_step(cluster):
    sender, receiver = cluster.sender(SHAPE, **LOCAL), cluster.receiver(SHAPE, **LOCAL)
    assert sender.story("r") == [None]
    receiver.register("r", sender.info(7))
    await_story(receiver, "to register room 7")
    assert receiver.story("r")[0].waiting_for.startswith("sender rank 0 at 127.0.0.1:")
    sender.register("r", 7)
    await_story(receiver, "the host to call receive")
    await_story(sender, "the destination from receiver rank 0 at 127.0.0.1:")
    receiver.receive("r", DESTINATION, 30)
    await_story(sender, "the host to send")
    sender.fill(SOURCE, 30, 7)
    receiver.expect(DESTINATION, 30, 7)
    sender.send("r", SOURCE, 30)
    await_story(receiver, "the next poll")
    assert str(receiver.story("r")[0]).endswith("voted complete\nwaiting for the next poll")
    succeed("r", sender, receiver)
    (story,) = receiver.story("r")
    assert (story.state, story.waiting_for, story.reason, story.cause) == ("Success", "", None, "")
    assert story.moved_bytes == 30 * TOKEN_BYTES
    changes = [step.dest for step in story.steps if step.source != step.dest]
    assert changes == ["Bootstrapped", "Transferring", "Success"]
    assert [step.time_s for step in story.steps] == sorted(step.time_s for step in story.steps)


def test_it_names_the_rank_of_its_own_group_that_is_behind(cluster):
    sender, receiver = cluster.sender(SHAPE, 2, **LOCAL), cluster.receiver(SHAPE, 2, **LOCAL)
    ahead, behind = receiver.only(0), receiver.only(1)
    sender.fill(SOURCE, 30, 1)
    receiver.expect(DESTINATION, 30, 1)
    sender.register("r", 1)
    sender.send("r", SOURCE, 30)
    ahead.register("r", sender.info(1))
    ahead.receive("r", DESTINATION, 30)
    await_story(ahead, "the next poll of every rank")
    await_story(ahead, "rank 1 of this group to register it", sender, receiver)
    behind.register("r", sender.info(1))
    await_story(ahead, "rank 1 of this group to vote complete", sender, receiver)
    await_story(sender.only(0), "rank 1 of this group to vote destination_known", sender, receiver)
    await_story(behind, "the host to call receive")
    behind.receive("r", DESTINATION, 30)
    succeed("r", sender, receiver)


def test_many_transfers_fold_into_a_few_lines(cluster):
    small = {**LOCAL, "staging_bytes": 16 * TOKEN_BYTES}
    sender, receiver = cluster.sender(SHAPE, **small), cluster.receiver(SHAPE, **small)
    transfer(sender, receiver, num_tokens=200)
    (story,) = receiver.story("r")
    assert sum(step.count for step in story.steps if step.signal == "landed") >= 50
    assert len(str(story).splitlines()) < 30 and "landed x" in str(story)


def test_it_gives_the_cause_before_and_after_the_group_agrees(cluster):
    sender, receiver = cluster.sender(SHAPE, **LOCAL), cluster.receiver(SHAPE, **LOCAL)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    sender.abort("r", "out of\nmemory")
    until(lambda: receiver.story("r")[0].cause)
    assert receiver.story("r")[0].reason is None
    _, failed = endings("r", sender, receiver)
    (story,) = receiver.story("r")
    assert (story.state, story.reason, story.cause) == ("Failed", FailureReason.PEER_ABORTED, failed.detail)
    last = str(story).splitlines()[-1]
    assert last.startswith("PEER_ABORTED: sender rank 0") and last.endswith(r"out of\nmemory")
    receiver.register("r", sender.info(2))
    (reused,) = receiver.story("r")
    assert (reused.state, reused.cause) == ("Bootstrapping", "")


def test_only_recent_requests_are_remembered_and_also_after_close():
    with pdfsm.KVSender(Pool(SHAPE).cache, pdfsm.Config(port=0, **LOCAL)) as sender:
        for room in range(MAX_RECENT_REQUESTS + 1):
            sender.register(str(room), room)
            sender.abort(str(room))
            assert len(sender.poll()) == 1
    assert sender.story("0") is None and sender.story("1").reason is FailureReason.ABORTED
