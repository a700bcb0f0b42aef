package api

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// ParsePort reads a port on one line: NAME[,key=value...], with the keys
// range, protocol, host, target, count, alias and allow (both repeatable), expose and sticky. The
// result is checked, but its defaults are not filled in.
func ParsePort(spec string) (Port, error) {
	name, options, _ := strings.Cut(spec, ",")
	if strings.Contains(name, "=") {
		return Port{}, Errorf(CodeInvalid, "port %.80q must start with a name, as in game,range=game,protocol=udp", spec)
	}
	return ParsePortOptions(strings.TrimSpace(name), options)
}

// ParsePortOptions reads the part of a one-line port after its name, as
// Kubernetes annotations and Nomad meta hold it.
func ParsePortOptions(name, options string) (Port, error) {
	p := Port{Name: name}
	seen := map[string]bool{}
	for option := range strings.SplitSeq(options, ",") {
		if strings.TrimSpace(option) == "" {
			continue
		}
		key, value, _ := strings.Cut(option, "=")
		key, value = strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(value)
		if seen[key] && key != "alias" && key != "allow" {
			return Port{}, Errorf(CodeInvalid, "port %q: %s is given twice", name, key)
		}
		seen[key] = true
		if err := p.setOption(key, value); err != nil {
			return Port{}, within(err, "", fmt.Sprintf("port %q", name))
		}
	}
	if _, err := p.Normalize(); err != nil {
		return Port{}, err
	}
	return p, nil
}

func (p *Port) setOption(key, value string) (err error) {
	switch key {
	case "range":
		p.Range, err = value, CheckShortName("range", value)
	case "protocol":
		p.Protocol, err = ParseProtocol(value)
	case "host":
		p.HostPort, err = parseNumber[HostPort](key, value)
	case "target":
		p.TargetPort, err = parseNumber[TargetPort](key, value)
	case "count":
		p.Count, err = parseNumber[int](key, value)
	case "alias":
		p.Aliases = append(p.Aliases, value)
	case "allow":
		p.Allow = append(p.Allow, Source(value))
	case "expose":
		p.Expose, err = parseSwitch(key, value)
	case "sticky":
		p.Sticky, err = parseSwitch(key, value)
	default:
		err = fmt.Errorf("unknown key %.40q; the keys are range, protocol, host, target, count, alias, allow, expose and sticky", key)
	}
	return err
}

// parseSwitch takes a key with no value for true.
func parseSwitch(key, value string) (bool, error) {
	on, err := strconv.ParseBool(strings.ToLower(cmp.Or(value, "true")))
	if err != nil {
		return false, fmt.Errorf("%s=%.40s is not true or false", key, value)
	}
	return on, nil
}

func parseNumber[N ~int](key, value string) (N, error) {
	n, err := strconv.Atoi(value)
	if err != nil || n < 1 || n > MaxPort {
		return 0, fmt.Errorf("%s=%.40s is not a number from 1 to %d", key, value, MaxPort)
	}
	return N(n), nil
}
