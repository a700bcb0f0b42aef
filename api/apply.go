package api

import "maps"

// Apply sets ranges and service policies, all or nothing.
type Apply struct {
	// Sources are stored first, once the whole request has been checked.
	Sources  []NamedSource   `json:"sources,omitempty"`
	Ranges   []Range         `json:"ranges,omitempty"`
	Services []ServicePolicy `json:"services,omitempty"`
	// Settings that are left out stay as they are, unless Prune is set.
	Settings
	// RemoveSignIn ends signing in, unless SignIn is set. An empty list removes TrustedProxies.
	RemoveSignIn bool `json:"removeSignIn,omitzero"`
	// Remove names ranges to remove. One that does not exist is no error.
	Remove []string `json:"remove,omitempty"`
	// Prune removes the ranges, policies, sources and settings that are not listed, but no list of a ban.
	Prune bool `json:"prune,omitzero"`
	// KeepUsedSources lets Prune leave a source that a range or a ban still uses, where it would refuse.
	KeepUsedSources bool `json:"keepUsedSources,omitzero"`
	// PruneServices removes the policies that are not listed, and no range.
	PruneServices bool `json:"pruneServices,omitzero"`
	// Force lets a deny, or a banned source, shut out all of a private range's sources.
	Force bool `json:"force,omitzero"`
	// DryRun checks the change and reports it, but does not make it.
	DryRun bool `json:"dryRun,omitzero"`
}

// Applied lists what an Apply changed, or would change.
type Applied struct {
	// Sources are without their networks.
	Sources  []Change[NamedSource]   `json:"sources,omitempty"`
	Ranges   []Change[Range]         `json:"ranges"`
	Services []Change[ServicePolicy] `json:"services"`
	// Settings says in words what each changed setting was and is. It has no secret.
	Settings []Change[string] `json:"settings,omitempty"`
	// Bans lists the ranges whose bans follow their numbers into another.
	Bans []MovedBans `json:"bans,omitempty"`
	// Effects says what that opens and closes, in the order of Sources and then Ranges.
	Effects []Effect `json:"effects,omitempty"`
	// Warnings names the nodes that cannot enforce the ranges.
	Warnings []string `json:"warnings,omitempty"`
	// SignInWarnings says which groups name a range that they cannot open, and what a change does to those who are signed in.
	SignInWarnings []string `json:"signInWarnings,omitempty"`
}

// Concerned says which agents must take in a change: those that have the
// request's ranges, or all if a range may have left some, or is not stored yet.
func (a Apply) Concerned(applied Applied) (w Wait) {
	if len(applied.Sources) > 0 {
		return w
	}
	for _, change := range applied.Ranges {
		left := change.Before != nil && (change.After == nil || !maps.Equal(change.Before.Nodes, change.After.Nodes))
		if left || a.DryRun && change.Before == nil {
			return w
		}
	}
	for _, r := range a.Ranges {
		w.Ranges = append(w.Ranges, r.Name)
	}
	return w
}

// Effect is one thing that the change of a range does.
type Effect struct {
	Range string `json:"range"`
	// Source is set if it is the change of this named source that does it.
	Source string     `json:"source,omitempty"`
	Kind   EffectKind `json:"kind"`
	// Text is for people, as in "opens 7100-7199 to 10.2.0.0/24".
	Text string `json:"text"`
}

// EffectKind says whether an [Effect] lets more in, or less, or neither.
type EffectKind string

// The kinds of effect. One that both opens and closes counts as opening.
const (
	EffectOpens  EffectKind = "opens"
	EffectCloses EffectKind = "closes"
	EffectNote   EffectKind = "note"
)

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
