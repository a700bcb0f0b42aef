package traefik

import (
	"cmp"
	"errors"
	"slices"
	"strings"
)

// oldLabel is a label of Traefik 1: traefik[.SEGMENT].FIELD. Each segment is a
// router with a service, and labels without one hold for every segment.
type oldLabel struct{ key, segment, field, value string }

func isOldField(word string) bool {
	return slices.Contains([]string{"port", "portindex", "portname", "protocol", "weight", "frontend", "backend"}, strings.ToLower(word))
}

func newOldLabel(key string, path []string, value string) oldLabel {
	l := oldLabel{key: key, value: value}
	if len(path) > 1 && !isOldField(path[0]) && isOldField(path[1]) {
		l.segment, path = path[0], path[1:]
	}
	l.field = strings.ToLower(strings.Join(path, "."))
	return l
}

// order applies a segment's labels after the shared ones and, among either,
// the port's number last, since it wins over an index or a name.
func (l oldLabel) order() (rank int) {
	if l.segment != "" {
		rank += 2
	}
	if l.field == "port" {
		rank++
	}
	return rank
}

func (s *spec) setOld(labels []oldLabel) {
	slices.SortStableFunc(labels, func(a, b oldLabel) int { return cmp.Compare(a.order(), b.order()) })
	var segments []string
	for _, l := range labels {
		if l.segment != "" && !slices.Contains(segments, l.segment) {
			segments = append(segments, l.segment)
		}
	}
	if len(segments) == 0 {
		segments = []string{defaultName}
	}
	for _, segment := range segments {
		if segment != defaultName {
			r := ensure(s.routers, id{kindHTTP, segment})
			r.broken = r.broken || checkWord(segment, "-_") != nil
			ensure(s.services, id{kindHTTP, segment})
		}
		for _, l := range labels {
			if l.segment == "" || l.segment == segment {
				s.report(l.key, s.setOldField(segment, l.field, l.value))
			}
		}
	}
}

func (s *spec) setOldField(name, field, value string) error {
	router := func(field string) error { return s.set(kindHTTP, "routers", name, field, value) }
	service := func(field, value string) error { return s.set(kindHTTP, "services", name, field, value) }
	switch field {
	case "ipaddressidx", "marathon.ipaddressidx", "domain":
		return nil // the Marathon adapter has acted on these
	case "port":
		return service("server.port", value)
	case "portindex":
		return service("server.port", "index:"+value)
	case "portname":
		return service("server.port", "name:"+value)
	case "protocol":
		return service("server.scheme", value)
	case "weight":
		return service("server.weight", value)
	case "frontend.passhostheader":
		return service("passhostheader", value)
	case "backend.loadbalancer.sticky", "backend.loadbalancer.stickiness":
		return service("sticky", value)
	case "backend.loadbalancer.stickiness.cookiename":
		return service("sticky.cookie.name", value)
	case "backend.healthcheck.path", "backend.healthcheck.interval", "backend.healthcheck.hostname", "backend.healthcheck.port", "backend.healthcheck.scheme":
		return service(strings.TrimPrefix(field, "backend."), value)
	case "frontend.entrypoints", "frontend.priority":
		return router(strings.TrimPrefix(field, "frontend."))
	case "frontend.rule":
		return ensure(s.routers, id{kindHTTP, name}).setOldRule(value)
	}
	if restrictsAccess(field, value) {
		ensure(s.routers, id{kindHTTP, name}).broken = true
		return errors.New("it restricts access in a way that Berth does not translate; use a Traefik 3 router with a middleware")
	}
	return errUnsupported
}

// restrictsAccess reports whether a route without the label would serve callers that Traefik 1 turned away.
func restrictsAccess(field, value string) bool {
	prefixes := []string{"auth", "whitelist", "redirect", "headers.sslredirect", "headers.ssltemporaryredirect", "headers.allowedhosts"}
	return !strings.EqualFold(value, "false") && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(field, "frontend."+prefix) })
}

func (r *routerSpec) setOldRule(old string) error {
	rule, rewrites, err := translateRule(old)
	if err = cmp.Or(checkText(old), err); err == nil {
		err = r.setRule(kindHTTP, rule)
	}
	r.rewrites, r.broken = rewrites, r.broken || err != nil
	return err
}
