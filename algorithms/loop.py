"""The on-policy loop: roll out, score, assign credit, update."""

from algorithms.algorithm import Algorithm
from algorithms.config.job import Job
from algorithms.control import Control, Stopped
from algorithms.data.order import prompts_of_step
from algorithms.models.reference import load_reference
from algorithms.schedule import learning_rates
from algorithms.training.learner import create_learner
from algorithms.training.ranks import Ranks
from algorithms.training.session import GraderFailure, Session
from algorithms.training.update import Updater


def train(algorithm: Algorithm, job: Job, ranks: Ranks, control: Control) -> None:
    """Train from the last checkpoint to the end. If asked to stop, save the last finished step and raise Stopped."""
    recipe, group_size = job.recipe, job.recipe.algo.num_generations
    with Session(job, ranks, control) as session:
        learner = create_learner(session.policy, job, ranks)
        updater = Updater(algorithm, learner, load_reference(session.policy, job), job, ranks, control)
        learning_rate = learning_rates(recipe.train, job.sizes.max_steps)
        if checkpoint := session.restore():
            learner.load(checkpoint)
            algorithm.state = dict(session.journal.tally.algorithm)
        try:
            session.evaluate_if_due()
            for step in range(session.step, job.sizes.max_steps):
                watch = session.begin_step()
                chosen = prompts_of_step(recipe.seed, step, recipe.train.prompts_per_step, len(session.data.train))
                prompts = [session.data.train[index] for index in chosen]

                samples = session.collector.sample(prompts, group_size, (recipe.seed, step), session.state, watch)
                session.check_grader(samples)
                rollout = updater.measure(samples, watch)
                credit = algorithm.credit(rollout)
                with watch.phase("update"):
                    metrics = updater.update(samples, rollout, credit, step, learning_rate(step))

                session.journal.tally.algorithm = dict(algorithm.state)
                session.finish_step(samples, credit.per_completion(rollout.mask), metrics | watch.metrics())
                session.evaluate_if_due()
                if session.is_save_due():
                    session.save(learner.save)
        except (Stopped, GraderFailure):  # both reach all ranks at the same place, with the weights unharmed
            session.save(learner.save)
            raise
        session.save_final_model()
