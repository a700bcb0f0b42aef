package runner

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"
)

// Action is what a step does to a program.
type Action string

// The actions.
const (
	Start   Action = "start"
	Stop    Action = "stop"
	Restart Action = "restart"
)

// Step is one difference between what runs and what is to run.
type Step struct {
	Claim  string `json:"claim"`
	Action Action `json:"action"`
	// Reason says what calls for a restart.
	Reason string `json:"reason,omitempty"`
	// KeepsClaim marks a restart during which the ports stay held.
	KeepsClaim bool `json:"keepsClaim,omitzero"`
}

// Steps compares the group with the programs that it is to have. Displaced
// names the claims that must give up their numbers even if nothing else differs.
func (g *Group) Steps(specs []Spec, displaced map[string]bool) []Step {
	var steps []Step
	wanted := map[string]bool{}
	for _, spec := range specs {
		name := spec.Claim.Name
		wanted[name] = true
		m := g.members[name]
		if m == nil {
			steps = append(steps, Step{Claim: name, Action: Start})
			continue
		}
		ofClaim, ofProgram := differences(m.spec, spec)
		if changed := slices.Concat(ofClaim, ofProgram); len(changed) > 0 {
			reason := strings.Join(changed, ", ") + " changed"
			steps = append(steps, Step{Claim: name, Action: Restart, Reason: reason, KeepsClaim: len(ofClaim) == 0 && !displaced[name]})
		} else if displaced[name] {
			steps = append(steps, Step{Claim: name, Action: Restart, Reason: "its range no longer has its number"})
		}
	}
	var stops []Step
	for _, name := range g.names() {
		if !wanted[name] {
			stops = append(stops, Step{Claim: name, Action: Stop})
		}
	}
	return append(stops, steps...)
}

// differences names the keys of berth.yaml in which two copies differ: those
// that make another claim, and those that concern only the program.
func differences(a, b Spec) (ofClaim, ofProgram []string) {
	note := func(list *[]string, key string, same bool) {
		if !same {
			*list = append(*list, key)
		}
	}
	note(&ofClaim, "ports", sameJSON(a.Claim.Ports, b.Claim.Ports))
	note(&ofClaim, "service", a.Claim.Service == b.Claim.Service)
	note(&ofClaim, "labels", maps.Equal(a.Claim.Labels, b.Claim.Labels))
	note(&ofClaim, "sidecar", sameJSON(a.Claim.Mesh, b.Claim.Mesh))
	note(&ofClaim, "checks", slices.Equal(a.Checks, b.Checks)) // they decide whether it starts out ready
	note(&ofProgram, "command", slices.Equal(a.Command, b.Command))
	note(&ofProgram, "env", maps.Equal(a.Env, b.Env))
	note(&ofProgram, "dir", a.Dir == b.Dir)
	note(&ofProgram, "user", a.User.same(b.User))
	return ofClaim, ofProgram
}

// sameJSON takes an empty list for a missing one, as a copy that was saved has it.
func sameJSON[T any](a, b T) bool {
	x, _ := json.Marshal(a) // the API's types always have an encoding
	y, _ := json.Marshal(b)
	return bytes.Equal(x, y)
}
