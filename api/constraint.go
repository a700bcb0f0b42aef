package model

import "slices"

// Condition says which values of something, such as a node's label, will do. The zero value takes any, or none.
type Condition struct {
	// In has the only values that will do, unless it is empty. NotIn has those that will not.
	In, NotIn []string
	// Present asks for some value, and Absent for none.
	Present, Absent bool
}

// Meets reports whether two conditions can hold at once.
func (c Condition) Meets(o Condition) bool {
	if len(c.In)+len(o.In) == 0 {
		return (!c.Present || !o.Absent) && (!c.Absent || !o.Present)
	}
	both := func(value string) bool { return c.takes(value) && o.takes(value) }
	return slices.ContainsFunc(c.In, both) || slices.ContainsFunc(o.In, both)
}

func (c Condition) takes(value string) bool {
	return !c.Absent && !slices.Contains(c.NotIn, value) && (len(c.In) == 0 || slices.Contains(c.In, value))
}
