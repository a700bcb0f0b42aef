package nomad

import (
	"cmp"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// Constraint is one of a job's, a group's or a task's, with the names of the API's JSON.
type Constraint struct{ LTarget, Operand, RTarget string }

// Only returns the nodes to which a group is kept, as far as that can be told without
// them. It leaves out patterns, versions and sets, so it may take more nodes than Nomad does.
func (j Job) Only(g Group) api.Constraints {
	only := api.Constraints{}
	if pool := cmp.Or(j.NodePool, "default"); pool != "all" {
		only["${node.pool}"] = api.Constraint{In: []string{pool}}
	}
	if len(j.Datacenters) > 0 && !strings.Contains(strings.Join(j.Datacenters, ""), "*") {
		only["${node.datacenter}"] = api.Constraint{In: j.Datacenters}
	}
	for _, c := range slices.Concat(j.Constraints, g.Constraints) {
		about, value := c.LTarget, c.RTarget
		if isVariable(value) {
			about, value = value, about
		}
		if !isVariable(about) || isVariable(value) {
			continue
		}
		next := only[about]
		switch {
		case c.Operand == "is_set":
			next.Present = true
		case c.Operand == "is_not_set":
			next.Absent = true
		case value != "" && slices.Contains([]string{"=", "==", "is"}, c.Operand):
			next.In = []string{value}
		case value != "" && slices.Contains([]string{"!=", "not"}, c.Operand):
			next.NotIn = append(next.NotIn, value)
		default:
			continue
		}
		only[about] = next
	}
	return only
}

func isVariable(text string) bool { return strings.HasPrefix(text, "${") }
