"""A site's log, in words."""

from pleura_node.privacy.events import (
    Approved,
    Asked,
    Charged,
    Counted,
    Declared,
    Enrolled,
    Event,
    Limits,
    Opened,
    Recovered,
    Required,
    Sampled,
    Scored,
    Sent,
    Switched,
    Trained,
)


def conditions_in_words(required: Required) -> str:
    conditions = ["secure aggregation"] * required.secure_aggregation + ["approval of each plan"] * required.approval
    return " and ".join(conditions) or "neither secure aggregation nor approval of each plan"


def event_in_words(event: Event) -> str:
    match event:
        case Opened():
            return f"Opened the ledger of {event.site}. {event_in_words(event.limits)}"
        case Enrolled():
            return f"Sent the site's name and public key to {event.coordinator}."
        case Limits():
            return f"The operator set the budget to ε = {event.budget:g}, and the cap on a run to {event.cap:g}."
        case Switched():
            return f"The operator set the site to {event.state}."
        case Declared():
            return f"The operator declared that the site labels: {', '.join(event.structures) or 'nothing'}."
        case Required():
            return f"The operator required {conditions_in_words(event)}."
        case Asked():
            return f"Run {event.offer.plan.run}, of ε = {event.offer.plan.epsilon:g}, asked for approval."
        case Approved():
            return f"The operator approved run {event.run}."
        case Counted():
            return (
                f"Charged ε = {event.epsilon:.3f} for the census of run {event.run}: {event.noised_patients}, noised."
            )
        case Scored():
            return f"Took the noised gains of run {event.scores.run}, for: {', '.join(event.scores.sums)}."
        case Sent(kind="count"):
            return f"Sent the noised census of run {event.run}."
        case Sent(kind="scores"):
            return f"Sent the noised gains of run {event.run} (SHA-256 {event.sha256})."
        case Charged():
            return f"Charged ε = {event.epsilon:.3f} for run {event.plan.run}; noised count {event.noised_patients}."
        case Sent(kind="update"):
            return f"Sent noised weights for round {event.number} of run {event.run} (SHA-256 {event.sha256})."
        case Sampled():
            return f"Drew the patients for round {event.number} of run {event.run}."
        case Trained():
            return f"Took the noised step of round {event.number} of run {event.run} (SHA-256 {event.sha256})."
        case Sent(kind="masked"):
            return f"Sent round {event.number} of run {event.run} for a secure sum (SHA-256 {event.sha256})."
        case Sent(kind="keys"):
            return f"Sent the keys of the pads shared with sites that left round {event.number} of run {event.run}."
        case Sent(kind="seed"):
            return f"Sent the seeds that open the secure sum of round {event.number} of run {event.run}."
        case Sent(kind="receipt"):
            return f"Received the signed model of run {event.run}, and said so."
        case Sent(kind="acceptance"):
            return f"Accepted run {event.run}, and sent the site's structures and a public key for secure aggregation."
        case Sent():
            return f"Refused an instruction: {event.code}."
        case Recovered():
            lost = sum(charge.epsilon for charge in event.charges)
            return f"Closed all runs after a restore, and charged ε = {lost:.3f} on the word of the {event.source}."
