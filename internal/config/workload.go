package config

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// The defaults of a check.
const (
	DefaultCheckInterval = 2 * time.Second
	DefaultCheckTimeout  = 2 * time.Second
)

// Workload is a program that `berth up` keeps running.
type Workload struct {
	Name   string
	Source yamldoc.Source
	// Count is how many copies run. It is 1 unless given, and may be 0.
	Count   int
	Command []string
	// Service is Name unless given.
	Service string
	Env     map[string]string
	// Dir is the working directory as written, or empty.
	Dir string
	// User is the name or number of the user to run as, or empty for Berth's own.
	User   string
	Labels api.Labels
	// Ports are normalized, and do not include the sidecar's.
	Ports []api.Port
	// PortSources has the place of each of Ports.
	PortSources []yamldoc.Source
	Checks      []Check
	// Sidecar is nil for a workload without one.
	Sidecar *Sidecar
}

// CheckType is how a check probes its port.
type CheckType string

// The types of check.
const (
	CheckTCP  CheckType = "tcp"
	CheckHTTP CheckType = "http"
)

// Check is a probe that decides whether a workload is ready. Its defaults are filled in.
type Check struct {
	Type CheckType
	// Port is the name, never an alias, of one of the workload's TCP ports.
	Port string
	// Path is set for HTTP.
	Path              string
	Interval, Timeout time.Duration
}

// Sidecar is a mesh sidecar in front of one of a workload's ports.
type Sidecar struct {
	// Port is the sidecar's fixed host port. Zero means a dynamic one.
	Port api.HostPort
	// Range is empty unless given.
	Range string
	// For is the name, never an alias, of the port behind the sidecar.
	For       string
	Upstreams []api.Upstream
}

// ClaimPort returns the sidecar's own port, for a claim of this service.
func (s Sidecar) ClaimPort(service string) api.Port {
	return api.Port{Name: api.SidecarPortName(service), Range: s.Range, Protocol: api.TCP, HostPort: s.Port, Sidecar: true}
}

func readWorkloads(list yamldoc.Node) []Workload {
	seen := map[string]bool{}
	return each(list, func(n yamldoc.Node) Workload {
		w := readWorkload(n)
		if seen[w.Name] {
			n.Failf("workload %q is listed twice; rename one, or use count", w.Name)
		}
		seen[w.Name] = true
		return w
	})
}

func readWorkload(n yamldoc.Node) Workload {
	n.Only("name", "count", "command", "service", "env", "dir", "user", "labels", "ports", "checks", "sidecar")
	w := Workload{
		Name:    n.Get("name").Text(),
		Source:  n.Source(),
		Count:   1,
		Command: each(n.Get("command"), yamldoc.Node.Text),
		Env:     readMap(n.Get("env")),
		Dir:     n.Get("dir").Text(),
		User:    filled(n.Get("user")).Text(),
		Labels:  readMap(n.Get("labels")),
	}
	n.Get("name").Check(api.CheckName("workload", w.Name))
	w.Service = cmp.Or(n.Get("service").Text(), w.Name)
	n.Get("service").Check(api.CheckName("service", w.Service))
	if count := filled(n.Get("count")); count.Exists() {
		if w.Count = count.Int(); w.Count < 0 || w.Count > api.MaxPort {
			count.Failf("count %d is not between 0 and %d", w.Count, api.MaxPort)
		}
	}
	if len(w.Command) == 0 || w.Command[0] == "" {
		n.Get("command").Failf("workload %q has no command; write command: [./program, argument]", w.Name)
	}
	for _, variable := range n.Get("env").Entries() {
		if variable.Key() == "" || strings.ContainsAny(variable.Key(), "=\x00") {
			variable.Failf("%.80q cannot be the name of an environment variable", variable.Key())
		}
	}
	var err error
	w.Ports, err = api.NormalizePorts(each(n.Get("ports"), readPort))
	n.Check(err)
	w.PortSources = each(n.Get("ports"), yamldoc.Node.Source)
	if len(w.Ports) == 0 {
		n.Get("ports").Failf("workload %q has no ports; write ports: [{name: http}]", w.Name)
	}
	w.Checks = each(n.Get("checks"), w.readCheck)
	w.Sidecar = w.readSidecar(filled(n.Get("sidecar")))
	return w
}

func readPort(n yamldoc.Node) api.Port {
	if n.IsScalar() {
		p, err := api.ParsePort(n.Text())
		if err != nil && strings.Contains(err.Error(), "must start with a name") {
			n.Failf("%w; inside [...], put quotes around a one-line port", err)
		}
		n.Check(err)
		return p
	}
	n.Only("name", "range", "protocol", "hostPort", "targetPort", "count", "aliases", "expose", "sticky", "host", "target", "alias", "allow")
	p := api.Port{
		Name:       n.Get("name").Text(),
		Range:      filled(n.Get("range")).Text(),
		Protocol:   api.Protocol(filled(n.Get("protocol")).Word()),
		HostPort:   api.HostPort(positive(either(n, "hostPort", "host"))),
		TargetPort: api.TargetPort(positive(either(n, "targetPort", "target"))),
		Count:      positive(n.Get("count")),
		Expose:     n.Get("expose").Bool(),
		Sticky:     n.Get("sticky").Bool(),
	}
	if allow := filled(n.Get("allow")); allow.IsScalar() {
		p.Allow = []api.Source{api.Source(allow.Text())}
	} else if p.Allow = each(allow, func(item yamldoc.Node) api.Source { return api.Source(item.Text()) }); allow.IsList() && len(p.Allow) == 0 {
		p.Allow = []api.Source{api.NoSource} // as in a range, an empty list is this host only
	}
	if aliases := either(n, "aliases", "alias"); aliases.IsScalar() {
		p.Aliases = []string{aliases.Text()}
	} else {
		p.Aliases = each(aliases, yamldoc.Node.Text)
	}
	return p
}

// either returns the value of a key that has two spellings.
func either(n yamldoc.Node, key, short string) yamldoc.Node {
	a, b := n.Get(key), n.Get(short)
	if !b.Written() {
		return a
	}
	if a.Written() {
		b.Failf("%s and %s mean the same; keep one", key, short)
	}
	return b
}

// positive reads a number that is either left out or from 1 to the last port.
func positive(n yamldoc.Node) int {
	v := filled(n).Int()
	if n.Exists() && (v < 1 || v > api.MaxPort) {
		n.Failf("%s %d is not between 1 and %d", n.Key(), v, api.MaxPort)
	}
	return v
}

// tcpPort returns the name of the port that n names, or else of the first TCP port.
func (w Workload) tcpPort(n yamldoc.Node) string {
	name := filled(n).Text()
	var names []string
	for _, p := range w.Ports {
		if p.Protocol.Overlaps(api.TCP) {
			if name == "" || slices.Contains(p.Names(), name) {
				return p.Name
			}
			names = append(names, p.Name)
		}
	}
	if len(names) == 0 {
		n.Failf("workload %q has no TCP port, which checks and sidecars need", w.Name)
	} else {
		n.Failf("workload %q has no TCP port named %.80q; choose from %s", w.Name, name, strings.Join(names, ", "))
	}
	return ""
}

func (w Workload) readCheck(n yamldoc.Node) Check {
	n.Only("type", "port", "path", "interval", "timeout")
	c := Check{
		Type:     CheckType(n.Get("type").Word()),
		Port:     w.tcpPort(n.Get("port")),
		Path:     n.Get("path").Text(),
		Interval: duration(n.Get("interval"), DefaultCheckInterval),
		Timeout:  duration(n.Get("timeout"), DefaultCheckTimeout),
	}
	switch c.Type {
	case CheckHTTP:
		if c.Path = cmp.Or(c.Path, "/"); c.Path[0] != '/' {
			n.Get("path").Failf("path %.80q must start with /", c.Path)
		}
	case CheckTCP:
		if c.Path != "" {
			n.Get("path").Failf("a tcp check has no path; remove it, or write type: http")
		}
	default:
		n.Get("type").Failf("a check's type is tcp or http, not %.40q", c.Type)
	}
	return c
}

func duration(n yamldoc.Node, fallback time.Duration) time.Duration {
	d := api.Duration(fallback)
	if n.Unmarshal(&d); d <= 0 {
		n.Failf("%s must be above zero", n.Key())
	}
	return time.Duration(d)
}

func (w Workload) readSidecar(n yamldoc.Node) *Sidecar {
	var s Sidecar
	switch {
	case !n.Exists(), n.IsScalar() && !n.Bool():
		return nil
	case n.IsScalar():
		s.For = w.tcpPort(n.Absent())
	default:
		n.Only("port", "range", "for", "upstreams")
		s = Sidecar{
			Port:      api.HostPort(positive(n.Get("port"))),
			Range:     filled(n.Get("range")).Text(),
			For:       w.tcpPort(n.Get("for")),
			Upstreams: each(n.Get("upstreams"), readUpstream),
		}
	}
	// The claim that the workload will make knows the remaining rules.
	_, err := api.Claim{
		Name: w.Name, Node: "node", Service: w.Service,
		Ports: append(slices.Clone(w.Ports), s.ClaimPort(w.Service)),
		Mesh:  &api.Mesh{Port: s.For, Upstreams: s.Upstreams},
	}.Normalize()
	n.Check(err)
	return &s
}

func readUpstream(n yamldoc.Node) api.Upstream {
	if !n.IsScalar() {
		n.Only("service", "localPort")
		return api.Upstream{Service: n.Get("service").Text(), LocalPort: api.TargetPort(positive(n.Get("localPort")))}
	}
	service, number, _ := strings.Cut(n.Text(), ":")
	port, err := strconv.Atoi(strings.TrimSpace(number))
	if err != nil {
		n.Failf("upstream %.80q is not SERVICE:LOCALPORT, such as counting:5000", n.Text())
	}
	return api.Upstream{Service: strings.TrimSpace(service), LocalPort: api.TargetPort(port)}
}
