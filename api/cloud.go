package api

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Cloud names a provider whose firewall Berth can write rules for.
type Cloud string

// The clouds.
const (
	AWS Cloud = "aws"
	GCP Cloud = "gcp"
)

// Limits of a [CloudStatus].
const (
	MaxCloudGaps    = 256
	MaxWiderRules   = 32
	MaxWiderSources = 16
)

// CloudStatus is what an [Adapter] says of a cloud's firewall that it keeps in step.
type CloudStatus struct {
	Cloud Cloud `json:"cloud"`
	// Firewall names it in words, as in "AWS security group sg-0a1b".
	Firewall string `json:"firewall"`
	// Labels are those of the nodes behind it. With none, all nodes are.
	Labels Labels `json:"labels,omitempty"`
	// AllRanges is set if it takes every range, whichever nodes that is on.
	AllRanges bool `json:"allRanges,omitzero"`
	// Position is up to where it has every change, but for the Gaps. It is zero if that is not known.
	Position Position `json:"position,omitzero"`
	// Gaps is cut off at MaxCloudGaps, so a full list vouches for nothing.
	Gaps []CloudGap `json:"gaps,omitempty"`
	// Wider are rules of others that let in more than a range does.
	Wider []WiderRule `json:"wider,omitempty"`
}

// CloudSubject is the range or the grant that a cloud's rule is for.
type CloudSubject struct {
	Range string `json:"range,omitempty"`
	// Grant is a grant's name, as [GrantInCloud] shortens it.
	Grant string `json:"grant,omitempty"`
}

// GrantInCloud returns the subject for a grant. A long name is cut to fit a rule's description.
func GrantInCloud(name string) CloudSubject {
	const longest = 160
	if len(name) > longest {
		name = fmt.Sprintf("%.*s.%.8x", longest, name, sha256.Sum256([]byte(name)))
	}
	return CloudSubject{Grant: name}
}

func (s CloudSubject) String() string {
	if s.Grant != "" {
		return "grant " + s.Grant
	}
	return "range " + s.Range
}

// CloudGap is a range or a grant whose rules in the cloud are not as they should be.
type CloudGap struct {
	CloudSubject
	// Closing is set if the cloud still lets in somebody whom it should not.
	Closing bool `json:"closing,omitzero"`
	// Refused says why waiting will not help. Without it, the change is on its way.
	Refused string `json:"refused,omitempty"`
}

// Refusal says in words what the cloud has refused, and what that leaves open.
func (g CloudGap) Refusal() string {
	if g.Closing {
		return fmt.Sprintf("the rules of %s still let in more than they should, since their change is refused: %s", g.CloudSubject, g.Refused)
	}
	return fmt.Sprintf("%s is refused: %s", g.CloudSubject, g.Refused)
}

// WiderRule is somebody else's rule, as far as it opens a range beyond the range's sources.
type WiderRule struct {
	Name     string   `json:"name"`
	Range    string   `json:"range"`
	Protocol Protocol `json:"protocol"`
	Ports    Spans    `json:"ports"`
	// Sources has up to MaxWiderSources. It is empty if the rule does not show them, as with a prefix list.
	Sources []netip.Prefix `json:"sources,omitempty"`
}

func (w WiderRule) String() string {
	var sources []Source
	for _, p := range w.Sources {
		sources = append(sources, Source(p.String()))
	}
	who := "a list of callers"
	if len(sources) > 0 {
		who = Audience(sources)
	}
	return fmt.Sprintf("rule %s, which is not Berth's, lets %s reach %s/%s of range %q", w.Name, who, w.Ports, w.Protocol, w.Range)
}

// Covers reports whether a node is behind the firewall.
func (c *CloudStatus) Covers(n Node) bool { return c != nil && n.Labels.Matches(c.Labels) }

// Refusals says in words what the cloud cannot take, or is "".
func (c *CloudStatus) Refusals() string {
	const shown = 3
	if c == nil {
		return ""
	}
	refused := slices.DeleteFunc(slices.Clone(c.Gaps), func(g CloudGap) bool { return g.Refused == "" })
	var texts []string
	for _, g := range refused[:min(shown, len(refused))] {
		texts = append(texts, g.Refusal())
	}
	if more := len(refused) - shown; more > 0 {
		texts = append(texts, fmt.Sprintf("and so are %d more", more))
	}
	return strings.Join(texts, "; ")
}

func (c *CloudStatus) validate() error {
	switch {
	case c == nil:
		return nil
	case c.Cloud != AWS && c.Cloud != GCP:
		return invalid("cloud.cloud", "cloud %.40q is not aws or gcp", c.Cloud)
	case c.Firewall == "" || len(c.Firewall) > MaxName:
		return invalid("cloud.firewall", "name the firewall, in at most %d bytes", MaxName)
	case len(c.Gaps) > MaxCloudGaps || len(c.Wider) > MaxWiderRules:
		return invalid("cloud", "a report has at most %d gaps and %d wider rules", MaxCloudGaps, MaxWiderRules)
	}
	return c.Labels.validate("cloud.labels")
}
