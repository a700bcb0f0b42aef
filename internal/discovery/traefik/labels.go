package traefik

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// The labels that others set for this package.
const (
	// EnableLabel must be true for a claim to be routed at all.
	EnableLabel = "traefik.enable"
	// HostLabel is the host name of a router that has no rule.
	HostLabel = "berth.host"
	// TagsLabel lists tags, by which a View chooses claims.
	TagsLabel = "traefik.tags"
)

// defaultName is that of a router or service which no label names.
const defaultName = "default"

// id names a router or service within one claim's labels.
type id struct {
	kind kind
	name string
}

type routerSpec struct {
	Router
	rewrites []Middleware
	// own are the middlewares that it takes from the labels.
	own resolved
	// broken is set by a wrong label. What it meant is unknown, and may have
	// been a restriction, so the router is left out.
	broken bool
}

// spec is what one set of labels asks for.
type spec struct {
	// service is Berth's.
	service string
	// canary is set for a claim that must get only the traffic of its own routers.
	canary      bool
	middlewares map[id]*middlewareSpec
	routers     map[id]*routerSpec
	services    map[id]*serviceSpec
	problems    []string
	// spellings has the first spelling of each name. Traefik's own label
	// providers take names that differ only in letter case as one.
	spellings map[string]string
	// garbled lists the kinds that have a label which fits no router or service.
	garbled []kind
}

func (s *spec) spell(name string) string {
	lower := strings.ToLower(name)
	if s.spellings[lower] == "" {
		s.spellings[lower] = name
	}
	return s.spellings[lower]
}

func ensure[T any](m map[id]*T, key id) *T {
	if m[key] == nil {
		m[key] = new(T)
	}
	return m[key]
}

// Label returns the value of a label whose key may be in any letter case, as
// Traefik's may. Of several spellings, the first in order counts.
func Label(labels api.Labels, key string) (value string, ok bool) {
	var found string
	for k, v := range labels {
		if strings.EqualFold(k, key) && (!ok || k < found) {
			found, value, ok = k, strings.TrimSpace(v), true
		}
	}
	return value, ok
}

// PortNumbers returns the numbers by which the labels choose ports, in order.
func PortNumbers(labels api.Labels) []int {
	var numbers []int
	for _, s := range parse("", labels).services {
		if !s.broken {
			numbers = append(numbers, s.port.number, s.checkPort.number)
		}
	}
	slices.Sort(numbers)
	return slices.DeleteFunc(slices.Compact(numbers), func(n int) bool { return n == 0 })
}

// parse reads the labels of a claim of the service.
func parse(service string, labels api.Labels) spec {
	s := spec{service: service, middlewares: map[id]*middlewareSpec{}}
	if !s.enabled(labels) {
		return s
	}
	s.routers, s.services, s.spellings = map[id]*routerSpec{}, map[id]*serviceSpec{}, map[string]string{}
	var old []oldLabel
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		path, value := strings.Split(key, "."), strings.TrimSpace(labels[key])
		if len(path) < 2 || !strings.EqualFold(path[0], "traefik") {
			continue
		}
		switch k := kind(strings.ToLower(path[1])); {
		case strings.EqualFold(key, EnableLabel), strings.EqualFold(key, TagsLabel):
		case len(path) > 2 && (k == "nomad" || k == "consulcatalog") && !isOldField(path[2]):
			s.setCatalogOption(key, strings.Join(path[2:], "."), value)
		case k == "tls":
			s.report(key, unsupported("certificates and TLS options hold for all of Traefik, so they belong in its own files"))
		case len(path) < 3 || k != kindHTTP && k != kindTCP && k != kindUDP || isOldField(path[2]):
			old = append(old, newOldLabel(key, path[1:], value))
		case len(path) > 4 && isCollection(path[2]):
			s.report(key, s.set(k, path[2], s.spell(path[3]), strings.Join(path[4:], "."), value))
		default:
			// It may have been meant to restrict any of them.
			s.garbled = append(s.garbled, k)
			s.problemf("label %.200q is not traefik.%s.routers.NAME.FIELD or traefik.%s.services.NAME.FIELD; every %s route is left out", key, k, k, k)
		}
	}
	s.setOld(old)
	host, ok := Label(labels, HostLabel)
	if !ok {
		host = strings.NewReplacer(".", "-", "_", "-").Replace(service)
	}
	s.complete(host)
	return s
}

// setCatalogOption applies a label of Traefik's providers for Consul and Nomad.
// One that cannot be honoured leaves out every route: a canary would else take
// the others' traffic, and a service of the mesh would be reached without TLS.
func (s *spec) setCatalogOption(key, option, value string) {
	err := errors.New("only canary and connect are known there")
	switch strings.ToLower(option) {
	case "canary":
		err = setBool(&s.canary, value)
	case "connect":
		var connect bool
		if err = setBool(&connect, value); connect {
			err = errors.New("only Traefik's own consulCatalog provider has an identity in Consul's mesh, and a plain route would go round the mesh; route the service with that provider, or remove the label")
		}
	}
	if err != nil {
		s.garbled = append(s.garbled, kindHTTP, kindTCP, kindUDP)
		s.problemf("label %.200q: %v; every route is left out", key, err)
	}
}

func isCollection(word string) bool {
	return slices.Contains([]string{"routers", "services", "middlewares", "serverstransports"}, strings.ToLower(word))
}

func (s *spec) enabled(labels api.Labels) (enabled bool) {
	if value, ok := Label(labels, EnableLabel); ok {
		s.report(EnableLabel, setBool(&enabled, value))
		return enabled
	}
	for key := range labels {
		if strings.HasPrefix(strings.ToLower(key), "traefik.") {
			s.problemf("there are Traefik labels, but nothing is routed without %s=true", EnableLabel)
			break
		}
	}
	return false
}

func (s *spec) problemf(format string, args ...any) {
	s.problems = append(s.problems, fmt.Sprintf(format, args...))
}

func (s *spec) report(key string, err error) {
	if errors.Is(err, errUnsupported) {
		s.problemf("label %.200q is ignored: %v", key, err)
	} else if err != nil {
		s.problemf("label %.200q: %v; its route is left out", key, err)
	}
}

func wrong(err error) bool { return err != nil && !errors.Is(err, errUnsupported) }

// set applies the label traefik.KIND.COLLECTION.NAME.FIELD.
func (s *spec) set(k kind, collection, name, field, value string) error {
	err := errors.Join(checkWord(name, "-_"), checkText(value))
	switch strings.ToLower(collection) {
	case "routers":
		r := ensure(s.routers, id{k, name})
		if err == nil {
			err = r.set(k, strings.ToLower(field), value)
		}
		r.broken = r.broken || wrong(err)
	case "services":
		svc := ensure(s.services, id{k, name})
		if err == nil {
			err = svc.set(k, field, value)
		}
		svc.broken = svc.broken || wrong(err)
	case "middlewares":
		m := ensure(s.middlewares, id{k, name})
		if err == nil {
			err = m.set(k, field, value)
		}
		m.broken = m.broken || err != nil
	default:
		err = unsupported("Traefik takes no transport from labels; define it in Traefik's own files, and name it as NAME@file")
	}
	return err
}

func (r *routerSpec) set(k kind, field, value string) error {
	switch {
	case field == "entrypoints":
		return setWords(&r.EntryPoints, value, "-_.")
	case field == "service":
		r.Service = value
		return nil
	case k == kindUDP:
		return errUnsupported
	case field == "rule":
		return r.setRule(k, value)
	case field == "rulesyntax":
		return setChoice(&r.RuleSyntax, value, "v2", "v3")
	case field == "priority":
		return setInt(&r.Priority, value, math.MinInt32, math.MaxInt32)
	case field == "middlewares":
		return setWords(&r.Middlewares, value, "-_.@")
	case field == "tls":
		var on bool
		err := setBool(&on, value)
		if on {
			r.TLS = &TLS{}
		}
		return err
	case strings.HasPrefix(field, "tls."):
		if r.TLS == nil {
			r.TLS = &TLS{}
		}
		return r.TLS.set(k, strings.TrimPrefix(field, "tls."), value)
	case strings.HasPrefix(field, "observability."):
		return unsupported("what Traefik logs and traces is for its admin to say, on the entry point")
	}
	// A misspelt "middlewares" or "entrypoints" must not leave the route wide open.
	return errors.New("a router takes rule, rulesyntax, entrypoints, priority, middlewares, service and tls")
}

func (r *routerSpec) setRule(k kind, rule string) error {
	v2, err := checkRule(k, rule)
	if r.Rule = rule; v2 {
		r.RuleSyntax = "v2"
	}
	return err
}

func (t *TLS) set(k kind, field, value string) error {
	const maxDomains = 100
	switch {
	case field == "certresolver":
		return setName(&t.CertResolver, value)
	case field == "options":
		return setName(&t.Options, value)
	case field == "passthrough" && k == kindTCP:
		return setBool(&t.Passthrough, value)
	}
	index, part, _ := strings.Cut(strings.TrimPrefix(field, "domains["), "].")
	if part != "main" && part != "sans" {
		return errors.New("tls takes certresolver, options, domains[N].main, domains[N].sans and, for TCP, passthrough")
	}
	var i int
	if err := setInt(&i, index, 0, maxDomains-1); err != nil {
		return err
	}
	for len(t.Domains) <= i {
		t.Domains = append(t.Domains, Domain{})
	}
	if part == "sans" {
		return setWords(&t.Domains[i].SANs, value, "-_.*")
	}
	t.Domains[i].Main = value
	return checkWord(value, "-_.*")
}

func namesOf[T any](m map[id]*T, k kind) []string {
	var names []string
	for key := range m {
		if key.kind == k {
			names = append(names, key.name)
		}
	}
	slices.Sort(names)
	return names
}

// complete adds what Traefik's own label providers assume: an HTTP route if
// nothing else is asked for, a service for a lone router, and the reverse.
func (s *spec) complete(host string) {
	if len(s.routers)+len(s.services)+len(s.garbled) == 0 {
		ensure(s.services, id{kindHTTP, defaultName})
	}
	for _, k := range []kind{kindHTTP, kindTCP, kindUDP} {
		routers, services := namesOf(s.routers, k), namesOf(s.services, k)
		switch {
		case len(routers) > 0 && len(services) == 0:
			services = []string{defaultName}
			ensure(s.services, id{k, defaultName})
		case len(routers) == 0 && len(services) == 1 && k == kindHTTP:
			routers = services
			ensure(s.routers, id{k, services[0]})
		case len(routers) == 0 && len(services) > 0:
			s.problemf("no router leads to the %s services; add labels traefik.%s.routers.NAME.*", k, k)
		}
		for _, name := range routers {
			r := s.routers[id{k, name}]
			if r.broken = r.broken || slices.Contains(s.garbled, k); r.broken {
				continue
			}
			r.Service = s.spell(r.Service)
			var unresolved error
			r.Middlewares, r.own, unresolved = s.resolveAll(k, r.Middlewares, 0)
			if err := errors.Join(r.chooseService(name, services), r.completeRule(k, host), unresolved); err != nil {
				r.broken = true
				s.problemf("%s router %q is left out: %v", k, name, err)
			}
		}
	}
}

// chooseService lets a router lead only to its own claim's services, and so
// neither to another workload nor to Traefik's dashboard.
func (r *routerSpec) chooseService(name string, services []string) error {
	switch {
	case slices.Contains(services, r.Service):
	case r.Service != "" && (len(services) > 1 || services[0] != defaultName || strings.Contains(r.Service, "@")):
		return fmt.Errorf("its service %.60q is not one that the claim's own labels define", r.Service)
	case len(services) == 1:
		r.Service = services[0]
	case slices.Contains(services, name):
		r.Service = name
	default:
		return errors.New("there are several services; choose one with the router's service label")
	}
	return nil
}

func (r *routerSpec) completeRule(k kind, host string) error {
	if r.TLS != nil {
		r.TLS.Domains = slices.DeleteFunc(r.TLS.Domains, func(d Domain) bool { return d.Main == "" && len(d.SANs) == 0 })
	}
	switch {
	case r.Rule == "" && k == kindTCP:
		return errors.New("it needs a rule, such as HostSNI(`*`)")
	case k != kindHTTP && len(r.EntryPoints) == 0 && matchesEveryHost(r.Rule):
		return errors.New("it would take other services' callers at every entry point; name its entrypoints")
	case r.Rule != "" || k == kindUDP:
		return nil
	}
	r.Rule = "Host(`" + host + "`)"
	return checkWord(host, "-_.")
}
