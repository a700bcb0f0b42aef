package api

import (
	"cmp"
	"time"
)

// Adapter is the last word of a program that keeps claims, or a cloud's firewall, in line with another system.
type Adapter struct {
	Name string `json:"name,omitempty"`
	// Within is the time in which it will report again.
	Within Duration `json:"within"`
	// Problem says why it is out of step with its system, if it is.
	Problem string `json:"problem,omitempty"`
	// Cloud is set by one that keeps a cloud's firewall.
	Cloud *CloudStatus `json:"cloud,omitzero"`

	// The server sets the fields below, and ignores them in a request.

	Owner string    `json:"owner,omitempty"`
	Heard time.Time `json:"heard,omitzero"`
	// Silent is set once Within has passed.
	Silent bool `json:"silent,omitzero"`
}

// Validate checks a request.
func (a Adapter) Validate() error {
	const longest = 4096
	var err error
	if a.Within <= 0 {
		err = invalid("within", "give the time in which the adapter will report again, such as 1m")
	} else if len(a.Problem) > longest {
		err = invalid("problem", "a problem has at most %d bytes", longest)
	}
	return cmp.Or(atField("name", CheckName("adapter", a.Name)), err, a.Cloud.validate())
}

// Trouble says why its claims or rules may be stale, or is empty.
func (a Adapter) Trouble() string {
	if a.Silent {
		return "has been silent since " + a.Heard.UTC().Format(time.RFC3339)
	} else if problem := cmp.Or(a.Problem, a.Cloud.Refusals()); problem != "" {
		return "is out of step: " + problem
	}
	return ""
}
