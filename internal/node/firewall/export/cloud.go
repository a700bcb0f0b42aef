package export

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// CloudRule is one rule of a cloud's firewall.
type CloudRule struct {
	// Name tells it from the others. Two rules of one name cannot both be in the cloud.
	Name string
	For  api.CloudSubject
	// Until is a grant's end, and zero for a range.
	Until time.Time
	Flows
}

// CloudRules is the one function that turns expanded ranges into a cloud's rules.
func CloudRules(cloud api.Cloud, ranges []Range) []CloudRule { return Split(cloud, wholeRules(ranges)) }

// wholeRules returns a rule for each range and family, since none can mix IPv4 and
// IPv6. A range without sources gets none: Google reads an empty list as everybody.
func wholeRules(ranges []Range) (rules []CloudRule) {
	for _, r := range ranges {
		for _, f := range families() {
			to := slices.DeleteFunc(slices.Clone(r.Destinations()), func(p netip.Prefix) bool { return p.Addr().Is4() != f.is4 })
			if sources := f.networks(r); len(sources) > 0 && (len(r.At) == 0 || len(to) > 0) {
				rules = append(rules, CloudRule{r.label() + "-" + f.name, r.subject(), r.Until, Flows{r.Range().Protocols(), r.Ports, sources, to}})
			}
		}
	}
	return rules
}

// Split divides rules into those that a cloud takes. Google takes them whole.
// AWS needs one for each protocol, span and network, which holds at every address.
func Split(cloud api.Cloud, whole []CloudRule) (rules []CloudRule) {
	if cloud != api.AWS {
		return whole
	}
	for _, w := range whole {
		for _, source := range w.Sources {
			for _, span := range w.Ports {
				for _, protocol := range w.Protocol.Each() {
					one := Flows{Protocol: protocol, Ports: api.Spans{span}, Sources: []netip.Prefix{source}}
					rules = append(rules, CloudRule{AWSName(one), w.For, w.Until, one})
				}
			}
		}
	}
	return rules
}

// AWSName names a rule of a security group, which has one span and one source, after what it allows.
func AWSName(f Flows) string {
	return fmt.Sprintf("%s_%s_%s", f.Protocol, f.Ports, strings.NewReplacer(".", "-", ":", "_", "/", "_").Replace(f.Sources[0].String()))
}

// CheckFit refuses the rules of one range or grant, split or not, if no quota could make room for them.
func CheckFit(cloud api.Cloud, rules []CloudRule) error {
	split := map[bool]int{} // by family
	for _, r := range rules {
		is4 := r.Sources[0].Addr().Is4()
		split[is4] += len(r.Sources) * len(r.Ports) * len(r.Protocol.Each())
		switch {
		case cloud == api.AWS && split[is4] > awsMostRules:
			return fmt.Errorf("it comes to %d rules of one IP family, and no security group takes over %d; give it fewer networks", split[is4], awsMostRules)
		case len(r.To) > gcpMostSources:
			return fmt.Errorf("its claims are at %d addresses, and a rule takes %d; grant single claims", len(r.To), gcpMostSources)
		case len(r.Sources) > gcpMostSources:
			return fmt.Errorf("it comes to %d networks of one IP family, and a rule takes %d; give it fewer", len(r.Sources), gcpMostSources)
		}
	}
	return nil
}

func (r Range) subject() api.CloudSubject {
	if r.Grant != "" {
		return api.GrantInCloud(r.Grant)
	}
	return api.CloudSubject{Range: r.Name}
}

// label starts the names of the range's rules at Google.
func (r Range) label() string {
	if r.Grant != "" {
		// Callers choose the names of grants, so this takes a hash that they cannot make collide.
		return fmt.Sprintf("grant-%.12x", sha256.Sum256(fmt.Appendln(nil, r.Grant, r.Name, r.Protocol)))
	}
	return slug(r.Name)
}
