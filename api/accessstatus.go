package api

// AccessState says what a grant or ban does now. It is a [FirewallState], or one of the two below.
type AccessState string

// The states that only grants and bans have.
const (
	// AccessBanned means that a ban, or a range's deny, shuts out all of a grant's sources.
	AccessBanned AccessState = "banned"
	// AccessIdle means that it holds nowhere, as a ban does whose range is gone.
	AccessIdle AccessState = "idle"
)

// AccessStatus is what the servers have seen of a grant or ban. Only listings have it.
type AccessStatus struct {
	// State is the worst on the nodes concerned.
	State AccessState `json:"state"`
	// Reason says why it is not enforced, what part of a grant a ban beats, or that only a cloud enforces it.
	Reason string `json:"reason,omitempty"`
}

// Outcome sums up an [Explanation].
type Outcome string

// The outcomes.
const (
	OutcomeGetsIn  Outcome = "gets_in"
	OutcomeDropped Outcome = "dropped"
	// OutcomeNoAnswer means that the port's holder is only in the other IP family.
	OutcomeNoAnswer Outcome = "no_answer"
	// OutcomeUnknown means that the node keeps rules which the servers have lost, or that a cloud's firewall lags.
	OutcomeUnknown Outcome = "unknown"
)
