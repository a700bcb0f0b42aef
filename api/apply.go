package api

// Apply sets ranges and service policies, all or nothing.
type Apply struct {
	Ranges   []Range         `json:"ranges,omitempty"`
	Services []ServicePolicy `json:"services,omitempty"`
	// Prune removes the ranges and policies that are not listed.
	Prune bool `json:"prune,omitzero"`
	// PruneServices removes the policies that are not listed, and no range.
	PruneServices bool `json:"pruneServices,omitzero"`
	// DryRun checks the change and reports it, but does not make it.
	DryRun bool `json:"dryRun,omitzero"`
}

// Applied lists what an Apply changed, or would change.
type Applied struct {
	Ranges   []Change[Range]         `json:"ranges"`
	Services []Change[ServicePolicy] `json:"services"`
	// Bans lists the ranges whose bans follow their numbers into another.
	Bans []MovedBans `json:"bans,omitempty"`
}

// MovedBans says that the bans of one range now hold in another, which has some of its numbers.
type MovedBans struct {
	From  string `json:"from"`
	To    string `json:"to"`
	Count int    `json:"count"`
}

// Change is one object before and after. Before is nil when it was created,
// and After when it was removed.
type Change[T any] struct {
	Name   string `json:"name"`
	Before *T     `json:"before,omitzero"`
	After  *T     `json:"after,omitzero"`
}

// Verb returns "created", "removed" or "changed".
func (c Change[T]) Verb() string {
	switch {
	case c.Before == nil:
		return "created"
	case c.After == nil:
		return "removed"
	}
	return "changed"
}
