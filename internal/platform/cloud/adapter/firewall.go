// Package adapter keeps a cloud's firewall equal to Berth's ranges and grants.
// It knows no SDK: berth-cloud gives it a [Firewall].
package adapter

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/export"
)

// Firewall is one security group, or the rules of one network for some instances.
// It is called by one goroutine, and each write is about what the last Read returned.
type Firewall interface {
	Read(ctx context.Context) (Listing, error)
	// Put makes rules, or replaces those of their names. It returns once the cloud has finished.
	Put(ctx context.Context, rules []export.CloudRule) error
	Remove(ctx context.Context, names []string) error
	// SetNote keeps a line of text beside the rules.
	SetNote(ctx context.Context, text string) error
}

// Listing is what a [Firewall] has.
type Listing struct {
	// Own are the rules with the cluster's [Mark].
	Own    []Own
	Others []Other
	Note   string
}

// Own is a rule that the adapter made.
type Own struct {
	export.CloudRule
	// Altered is set if somebody has given it a setting that a CloudRule cannot express.
	Altered bool
}

func (r Own) is(want export.CloudRule) bool {
	return !r.Altered && r.Name == want.Name && r.For == want.For && r.Until.Equal(want.Until) && r.Equal(want.Flows)
}

// Other is somebody else's rule for the same instances.
type Other struct {
	// Name is for people.
	Name string
	export.Flows
	// Takes is the name of a rule that the cloud would refuse as a duplicate of this one, if any.
	Takes string
	// Unlisted is set if it has sources that it does not show, as with a prefix list.
	Unlisted bool
	// Denies is set for a rule that drops these flows before Berth's rules see them.
	Denies bool
}

// Refusal is the error of a write that the cloud has understood and will not
// make, as past a quota. Other writes may succeed, and trying again at once will not help.
type Refusal struct{ Err error }

func (r Refusal) Error() string { return r.Err.Error() }
func (r Refusal) Unwrap() error { return r.Err }

// PastQuota returns the Refusal for a write that a quota has no room for.
func PastQuota(err error) error {
	return Refusal{fmt.Errorf("%w (raise that quota, or remove rules)", err)}
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[Refusal](err)
	return refused
}

// Mark is the name by which a cluster knows its rules.
type Mark string

// markPattern fits into the names of Google's rules, where two dashes end it.
var markPattern = regexp.MustCompile(`^[a-z0-9]+(-[a-z0-9]+)*$`)

// Check refuses a mark that not every cloud takes.
func (m Mark) Check() error {
	const longest = 16
	if len(m) > longest || !markPattern.MatchString(string(m)) {
		return fmt.Errorf("%q is not a name such as prod-eu, of up to %d small letters, digits and single dashes", m, longest)
	}
	return nil
}

// Tag starts the description of each of the cluster's rules.
func (m Mark) Tag() string { return "berth:" + string(m) }

// Describe returns a rule's description. It has a grant's end, so that the rule can be removed on time without the servers.
func (m Mark) Describe(r export.CloudRule) string {
	text := m.Tag() + " " + r.For.String()
	if !r.Until.IsZero() {
		text += " until " + r.Until.UTC().Format(time.RFC3339Nano)
	}
	return text
}

// Read returns a rule with what its description says, and whether that has the mark.
func (m Mark) Read(name, description string, flows export.Flows) (r Own, marked bool) {
	r.Name, r.Flows, r.For = name, flows, api.CloudSubject{Range: name}
	words := strings.Fields(description)
	switch {
	case len(words) == 3 && words[1] == "range":
		r.For.Range = words[2]
	case len(words) == 5 && words[1] == "grant":
		r.For = api.CloudSubject{Grant: words[2]}
		r.Until, _ = time.Parse(time.RFC3339Nano, words[4]) // it counts as altered below
	}
	r.Altered = m.Describe(r.CloudRule) != description
	return r, len(words) > 0 && words[0] == m.Tag()
}
