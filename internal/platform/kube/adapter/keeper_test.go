package adapter

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
)

// pass brings Berth in line with a PortRange "game" that has this spec, and returns its conditions.
func (w *world) pass(k *keeper, spec string, deleted bool) string {
	w.t.Helper()
	object := &portRange{ObjectMeta: metav1.ObjectMeta{Name: "game", Finalizers: []string{rangeFinalizer}}, Spec: []byte(spec)}
	if deleted {
		object.DeletionTimestamp = new(metav1.Now())
	}
	p := k.newRangePass([]*portRange{object}, nil)
	err := p.run(w.t.Context())
	k.refused = p.refused()
	return fmt.Sprint(p.statusOf(object, err).Conditions)
}

func TestARangeKeepsThePortsOfAPodWhoseNodeIsDeleted(t *testing.T) {
	w := newWorld(t)
	pod := w.bound(w.admitted("web", "web"))
	w.put(pod, w.cached, w.stored)
	must(t, w.berth.DeleteNode(t.Context(), "n1"))
	w.sync()
	if _, err := w.reconcilePod(t.Context(), kclient.ObjectKeyFromObject(pod)); !strings.Contains(fmt.Sprint(err), "when the Node is deleted") || w.objectTroubles() == nil {
		t.Errorf("got %v, and doctor is told %v", err, w.objectTroubles())
	}
	k := w.newKeeper()
	for _, c := range []struct {
		spec             string
		deleted, refused bool
		want             string
	}{
		{`{"ports": "7000-7009"}`, true, false, `cannot remove range "game": Pod games/web holds 7000 on node n1`},
		{`{"ports": "7001-7009"}`, true, true, `nor is its spec applied: cannot shrink`},
		{`{"ports": "7001-7009"}`, false, true, `cannot shrink range "game": Pod games/web holds 7000`},
		{`{"ports": "7000-7009", "nodes": {"pool": "edge"}}`, false, true, `cannot shrink range "game": Pod games/web holds 7000`},
		{`{"ports": "7000-7005"}`, false, false, "Applied"},
	} {
		got := w.pass(k, c.spec, c.deleted)
		if !strings.Contains(got, c.want) || k.refused != nil != c.refused {
			t.Errorf("%+v: the status says %q, and doctor is told %v", c, got, k.refused)
		}
		if r, err := w.berth.Range(t.Context(), "game"); err != nil || !r.Ports.Contains(7000) || len(r.Nodes) > 0 {
			t.Fatalf("%+v left %v, %v", c, r, err)
		}
	}
}

func TestAPodWhoseClaimCannotReturnKeepsItsOtherNumbersAndIsReported(t *testing.T) {
	w := newWorld(t)
	w.server.AddRange(t, "gone", "8000-8009")
	w.sync()
	pod := w.admitted("web", "web")
	pod.Annotations["ports.berth.dev/b"] = "range=gone"
	_, err := w.preparePod(t.Context(), pod, "games")
	must(t, err)
	pod = w.bound(pod)
	w.put(pod, w.cached, w.stored)
	must(t, w.berth.Release(t.Context(), claimName(pod, "n1", ""), ""))
	must(t, w.berth.DeleteRange(t.Context(), "gone"))
	_, err = w.berth.PutRange(t.Context(), api.Range{Name: "game", Ports: api.Spans{{First: 7000, Last: 7000}}})
	must(t, err)

	w.reconcile(pod)
	if got, err := w.bind(t.Context(), w.admitted("other", "other"), "n1", false); api.CodeOf(err) != api.CodeRangeExhausted {
		t.Errorf("another Pod got %v, %v", got, err)
	}
	if got := fmt.Sprint(w.objectTroubles()); !strings.Contains(got, `games/web: `) || !strings.Contains(got, `no range "gone"`) {
		t.Errorf("doctor is told %s", got)
	}
	w.server.AddRange(t, "gone", "8000-8009")
	w.reconcile(pod)
	w.expect("web:7000 web:8000")
	must(t, w.objectTroubles())
}

func TestARangeThatAnUninstallLeftIsPrunedWithItsPortRange(t *testing.T) {
	w := newWorld(t)
	left := &portRange{Spec: []byte(`{"ports": "7000-7009"}`), Status: portRangeStatus{Applied: &api.Range{Name: "game"}}}
	left.SetGroupVersionKind(portRangeKind())
	left.Name, left.Labels = "game", map[string]string{valuesLabel: "true"}
	must(t, w.savePortRange(t.Context(), left))
	k, none := w.newKeeper(), &values{prune: true}
	_, err := k.keepValues(t.Context(), none, []*portRange{left})
	must(t, err)
	objects, err := k.listPortRanges(t.Context())
	must(t, err)
	must(t, k.newRangePass(objects, none).run(t.Context()))
	if _, err := w.berth.Range(t.Context(), "game"); api.CodeOf(err) != api.CodeNotFound {
		t.Errorf("looking the range up gave %v", err)
	}
}

func TestValuesWithoutRangesStoreTheirSourcesAndRemoveNothing(t *testing.T) {
	w := newWorld(t)
	object := &portRange{Spec: []byte(`{"ports": "7000-7009"}`)}
	object.SetGroupVersionKind(portRangeKind())
	object.Name, object.Labels = "game", map[string]string{valuesLabel: "true"}
	must(t, w.savePortRange(t.Context(), object))
	k := w.newKeeper()
	for _, prune := range []bool{true, false} {
		v, err := k.readValues(&corev1.ConfigMap{Data: map[string]string{"prune": fmt.Sprint(prune), "berth.yaml": "ranges: []\nsources: {vpn: [10.2.0.0/24]}"}})
		if err != nil || v == nil || len(v.Sources) != 1 {
			t.Fatalf("got %+v, %v", v, err)
		}
		_, err = k.keepValues(t.Context(), v, []*portRange{object})
		must(t, err)
		objects, err := k.listPortRanges(t.Context())
		if err != nil || len(objects) != 1 || objects[0].DeletionTimestamp != nil || fromValues(objects[0]) != prune {
			t.Errorf("with prune=%t there are %+v, %v", prune, objects, err)
		}
	}
}
