package kube

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
)

// resourceName is what Kubernetes allows after the slash of a resource's name.
var resourceName = regexp.MustCompile(`^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$`)

// IsResource reports whether Pods can have a range's numbers, which the
// scheduler then counts as an extended resource.
func IsResource(r api.Range) bool {
	return ports.CheckGrantable(r) == nil && resourceName.MatchString(r.Name)
}

// checkNamespace refuses a namespace that the range is not for. A manifest
// that names none may yet be applied in the right one.
func checkNamespace(r api.Range, namespace string) error {
	if namespace != "" && len(r.Namespaces) > 0 && !slices.Contains(r.Namespaces, namespace) {
		return model.RangeForbidden.Errorf("range %q (%s) is not for namespace %s; use another, or have an admin add the namespace to the range's namespaces", r.Name, r.Ports, namespace)
	}
	return nil
}

// choices lists, for an error, the ranges of one manager that a namespace may use.
func choices(ranges ports.Ranges, namespace string, manager api.Manager) string {
	const shown = 10
	who := "it"
	if namespace != "" {
		who = "namespace " + namespace
	}
	var names []string
	for _, r := range ranges {
		if r.ManagedBy == manager && checkNamespace(r, namespace) == nil && (manager.Foreign() || IsResource(r)) {
			names = append(names, r.Name)
		}
	}
	if len(names) == 0 {
		return fmt.Sprintf("%s has no range with managedBy: %s, so ask an admin to add one", who, manager)
	}
	slices.Sort(names)
	if len(names) > shown {
		names = append(names[:shown], "…")
	}
	return fmt.Sprintf("%s may use: %s", who, strings.Join(names, ", "))
}

// AssignRanges returns normalized, requested ports with the range of each
// filled in. It refuses what lies outside the ranges that the namespace may use.
func AssignRanges(ranges ports.Ranges, requested []api.Port, namespace string) ([]api.Port, error) {
	requested = slices.Clone(requested)
	for i, p := range requested {
		r, err := requestedRange(ranges, p, namespace)
		// Only the servers know the named sources, and refuse the claim.
		if err == nil && len(ports.NamesToCheck(p.Allow, ports.Ranges{r})) == 0 {
			err = ports.CheckAllow(p, ports.Ranges{r}, nil)
		}
		if err != nil {
			return nil, requestError(p.Name, err)
		}
		requested[i].Range = r.Name
	}
	return requested, nil
}

func requestedRange(ranges ports.Ranges, p api.Port, namespace string) (api.Range, error) {
	usable := func() string { return choices(ranges, namespace, api.ManagedByBerth) }
	r, err := ports.RangeFor(ranges, p)
	switch {
	case ports.ReasonOf(err) == ports.UnknownRange:
		return r, fmt.Errorf("%w; %s", err, usable())
	case err != nil:
		return r, err
	case r.Name == "":
		return r, model.OutsideRange.Errorf("host port %d is in no range, and Berth gives Pods ports only inside ranges; %s", p.HostPort, usable())
	case ports.CheckGrantable(r) != nil:
		return r, model.RangeForbidden.Errorf("%s picks the numbers of range %q; %s", r.ManagedBy, r.Name, usable())
	case ports.CheckBlockEdge(r, p) != nil:
		return r, ports.CheckBlockEdge(r, p)
	case !IsResource(r):
		return r, model.RangeForbidden.Errorf("range %q cannot be a Kubernetes resource; have an admin give it a name that starts and ends with a letter or digit", r.Name)
	case !slices.ContainsFunc(r.Ports, func(s api.Span) bool { return s.Size() >= p.Size() }):
		return r, model.NeverFits.Errorf("range %q (%s) has no %d numbers in a row; lower count, or use a wider range", r.Name, r.Ports, p.Size())
	}
	return r, checkNamespace(r, namespace)
}

// checkHostPort refuses a number in a range that is not for the namespace.
func checkHostPort(ranges ports.Ranges, p api.Port, namespace string) error {
	for _, r := range ranges.Around(p) { // any namespace may use a number in no range
		if err := checkNamespace(r, namespace); err != nil {
			return fmt.Errorf("hostPort %d: %w", p.HostPort, err)
		}
	}
	return nil
}

// Observe returns ports that another system chose, ready to be recorded. One
// in a range that is not for the namespace is recorded at loopback: that keeps
// the number from other claims, but does not open it. The error names such a port.
func Observe(ranges ports.Ranges, chosen []api.Port, namespace string) (observed []api.Port, forbidden error) {
	observed = slices.Clone(chosen)
	for i, p := range observed {
		if err := checkHostPort(ranges, p, namespace); err != nil {
			observed[i].HostAddress = netip.AddrFrom4([4]byte{127, 0, 0, 1})
			forbidden = err
		}
	}
	return observed, forbidden
}

// InGrantableRanges returns the ports whose numbers Berth might give to a claim.
func InGrantableRanges(ranges ports.Ranges, all []api.Port) []api.Port {
	return slices.DeleteFunc(slices.Clone(all), func(p api.Port) bool {
		return !slices.ContainsFunc(ranges.Around(p), func(r api.Range) bool { return ports.CheckGrantable(r) == nil })
	})
}
