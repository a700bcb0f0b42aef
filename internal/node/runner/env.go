package runner

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// inherited returns an environment without Berth's token, and without the
// ports of an enclosing workload.
func inherited(environ []string) []string {
	withheld := []string{"BERTH_TOKEN=", "BERTH_TOKEN_FILE=", "BERTH_PORT_", "BERTH_ADDR_", "BERTH_IP_", "BERTH_PUBLIC_ADDR_", "BERTH_PUBLIC_IP=", "BERTH_COUNT_", "BERTH_LAST_PORT_", "BERTH_UPSTREAM_"}
	return slices.DeleteFunc(slices.Clone(environ), func(variable string) bool {
		return slices.ContainsFunc(withheld, func(prefix string) bool { return strings.HasPrefix(variable, prefix) })
	})
}

// ClaimEnv returns the variables that a program gets for its claim, as NAME=value.
// No value has a character that a shell or systemd would need quoted.
func ClaimEnv(c api.Claim, node api.Node) []string {
	return append(portEnv(c, node), upstreamEnv(c)...)
}

// portEnv tells a program its ports.
func portEnv(c api.Claim, node api.Node) []string {
	env := []string{"BERTH_CLAIM=" + c.Name}
	if first := slices.IndexFunc(c.Ports, func(p api.Port) bool { return !p.Sidecar }); first >= 0 {
		env = append(env, fmt.Sprintf("PORT=%d", c.Ports[first].Target()))
	}
	if node.PublicAddress.IsValid() {
		env = append(env, "BERTH_PUBLIC_IP="+node.PublicAddress.String())
	}
	for _, p := range c.Ports {
		for _, name := range p.Names() {
			set := func(kind string, value any) {
				env = append(env, fmt.Sprintf("BERTH_%s_%s=%v", kind, api.EnvName(name), value))
			}
			set("PORT", p.Target())
			if p.Count > 1 {
				set("COUNT", p.Count)
				set("LAST_PORT", int(p.Target())+p.Count-1)
			}
			if p.HostPort != 0 {
				set("ADDR", netip.AddrPortFrom(cmp.Or(p.HostAddress, node.Address), uint16(p.HostPort)))
			}
			if p.HostAddress.IsValid() {
				set("IP", p.HostAddress)
			}
			if p.HostPort != 0 && node.PublicAddress.IsValid() {
				set("PUBLIC_ADDR", netip.AddrPortFrom(node.PublicAddress, uint16(p.HostPort)))
			}
		}
	}
	return env
}

var reference = regexp.MustCompile(`\$?\$\{BERTH_\w+\}`)

// expand replaces each ${BERTH_...} in text, and each $${BERTH_...} with the
// reference itself. All else is left alone, since it may be meant for a shell.
func expand(text string, env []string) (string, error) {
	var unknown string
	expanded := reference.ReplaceAllStringFunc(text, func(ref string) string {
		if strings.HasPrefix(ref, "$$") {
			return ref[1:]
		}
		for _, variable := range slices.Backward(env) {
			if value, ok := strings.CutPrefix(variable, ref[2:len(ref)-1]+"="); ok {
				return value
			}
		}
		unknown = ref
		return ref
	})
	if unknown == "" {
		return expanded, nil
	}
	var ports []string
	for _, variable := range env {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "BERTH_PORT_") {
			ports = append(ports, name)
		}
	}
	return "", fmt.Errorf("%s is not set; the ports are in %s. To pass the text on as it is, write $%s", unknown, strings.Join(ports, ", "), unknown)
}
