package api

import (
	"maps"
	"slices"
)

// Constraint says which values of something, such as a node's label, will do. The zero value takes any, or none.
type Constraint struct {
	// In has the only values that will do, unless it is empty. NotIn has those that will not.
	In    []string `json:"in,omitempty"`
	NotIn []string `json:"notIn,omitempty"`
	// Present asks for some value, and Absent for none.
	Present bool `json:"present,omitzero"`
	Absent  bool `json:"absent,omitzero"`
}

// Meets reports whether two constraints can hold at once.
func (c Constraint) Meets(o Constraint) bool {
	if len(c.In)+len(o.In) == 0 {
		return (!c.Present || !o.Absent) && (!c.Absent || !o.Present)
	}
	both := func(value string) bool { return c.takes(value) && o.takes(value) }
	return slices.ContainsFunc(c.In, both) || slices.ContainsFunc(o.In, both)
}

func (c Constraint) takes(value string) bool {
	return !c.Absent && !slices.Contains(c.NotIn, value) && (len(c.In) == 0 || slices.Contains(c.In, value))
}

func (c Constraint) equal(o Constraint) bool {
	return slices.Equal(c.In, o.In) && slices.Equal(c.NotIn, o.NotIn) && c.Present == o.Present && c.Absent == o.Absent
}

// Constraints say on which nodes a workload may run, by what each is about. Empty means on any.
type Constraints map[string]Constraint

// Meet reports whether one node could satisfy both.
func (cs Constraints) Meet(o Constraints) bool {
	for about, c := range cs {
		if !c.Meets(o[about]) {
			return false
		}
	}
	return true
}

// Equal reports whether both say the same, in the same order.
func (cs Constraints) Equal(o Constraints) bool { return maps.EqualFunc(cs, o, Constraint.equal) }

// Or returns constraints that take every node which either takes, and perhaps more.
func (cs Constraints) Or(o Constraints) Constraints {
	either := Constraints{}
	for about, c := range cs {
		if other := o[about]; c.equal(other) {
			either[about] = c
		} else if len(c.In) > 0 && len(other.In) > 0 {
			either[about] = Constraint{In: slices.Compact(slices.Sorted(slices.Values(slices.Concat(c.In, other.In))))}
		}
	}
	return either
}
