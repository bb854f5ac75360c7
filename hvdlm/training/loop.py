"""The training loop. Every rank runs it, and every branch in it depends only on what all ranks know."""

from contextlib import closing

from hvdlm.data.batches import prefetch
from hvdlm.training.job import Job
from hvdlm.training.requests import STOPS, Request
from hvdlm.training.schedule import learning_rate


def train(job: Job) -> str:
    """Train until the run is finished or stopped, and return which: `finished`, `step_limit`, or a Request's value."""
    config, state = job.config, job.state
    with closing(prefetch(job.feed.work(state.position))) as feed:
        for work in job.meter.timed(feed):
            step = work.step
            state.step, state.position = state.step + 1, step.after
            lr = learning_rate(config.optim, step.progress, state.lr_factor)
            job.seed_dropout()
            outcome = job.sync.step(work, lr, state.step)

            at_limit = state.step == config.train.stop_after_steps
            pausing = step.ends_sub_epoch or at_limit or bool(outcome.requests)
            if pausing:
                outcome = outcome.then(job.sync.settle())
            job.account(outcome, lr, step.done, pausing)
            if not pausing:
                continue

            reason = next(
                (stop.value for stop in STOPS if stop in outcome.requests), "step_limit" if at_limit else None
            )
            if state.position.sub_epoch == job.feed.order.sub_epochs:
                reason = "finished"
            dev_ppl = job.end_sub_epoch(lr) if step.ends_sub_epoch else None
            # Amid non-finite steps the weights are suspect, and must not push good checkpoints out.
            if reason or step.ends_sub_epoch or not outcome.failing or Request.SAVE_FAILED in outcome.requests:
                job.save(dev_ppl, wait=bool(reason))
            if reason:
                return reason
            job.meter.restart()
    return "finished"
