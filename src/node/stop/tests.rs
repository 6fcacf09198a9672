use super::plan::*;
use crate::{Phase::*, testing::*};

#[test]
fn a_late_notice_spares_a_later_run_in_any_phase_and_only_that() {
    let notice = |session, sent, run_count| EndNotice {
        session,
        sent,
        run_count,
    };
    // The run began in tick 500, and was moved in tick 2,000.
    for phase in PHASES.into_iter().filter(|&phase| phase != Unrecorded) {
        let mut record = job_in(phase, 20, "0").record.unwrap();
        (record.run.began, record.placement.run_count) = (5_000_000_000, Some(2));
        for (notice, living_leader, is_spared) in [
            (notice(Some(40), Some(900), None), None, false),
            (notice(Some(40), Some(900), None), Some(40), false),
            (notice(Some(40), Some(500), None), None, false),
            (notice(None, Some(900), None), Some(40), false),
            (notice(Some(30), Some(900), None), Some(40), true),
            (notice(None, Some(499), None), None, true),
            (notice(None, None, Some(1)), None, true),
            (notice(None, None, Some(2)), None, false),
            (notice(None, None, Some(3)), None, false),
            (notice(None, None, None), None, false),
        ] {
            assert_eq!(
                is_of_earlier_run(notice, &record, living_leader),
                is_spared,
                "{notice:?} {living_leader:?}"
            );
        }
    }
}

#[test]
fn a_cgroup_is_removed_only_under_the_lock_and_never_behind_the_moms_back() {
    use {Cleanup::*, LockState::*, Treatment::*};
    let (ours, unconfined) = (job_in(Running, 1, "0"), job_in(Unconfined, 1, "0"));
    let moms = with(ours.clone(), |record| record.run.made_by_mom = true);
    for (job, cleanup, lock, expected) in [
        (&ours, Everything, Held, Remove),
        (&ours, KeepMomsCgroup, Held, Remove),
        (&ours, ProcessesOnly, Held, Empty),
        (&ours, Everything, Busy, Empty),
        (&ours, KeepMomsCgroup, Broken, Empty),
        (&ours, FailedStart, Held, Remove),
        (&moms, FailedStart, Held, Empty),
        (&moms, Everything, Held, Remove),
        (&moms, KeepMomsCgroup, Held, Empty),
        (&unconfined, KeepMomsCgroup, Held, Leave),
        (&unconfined, Everything, Held, Remove),
    ] {
        assert_eq!(
            treatment(job, cleanup, lock),
            expected,
            "{cleanup:?} {lock:?} {job:?}"
        );
    }
}

#[test]
fn each_phase_has_its_next_step() {
    use {Remains::*, Step::*};
    for phase in PHASES {
        let while_dying = match phase {
            Stuck => MarkStuck,
            Ending | Unrecorded => Repeat,
            Starting | Running | Suspended | Unconfined => MarkEnding,
        };
        for (remains, in_time) in [(Dying, while_dying), (Surviving, MarkStuck)] {
            let steps =
                [false, true].map(|is_out_of_time| next_step(phase, remains, is_out_of_time));
            assert_eq!(steps, [in_time, MarkStuck], "{phase:?} {remains:?}");
        }
    }
}

#[test]
fn without_the_lock_an_end_goes_on_for_as_long_as_that_can_help() {
    use LockState::*;
    for (lock, is_empty, in_time) in [
        (Busy, true, false),
        (Busy, false, false),
        (Broken, true, true),
        (Broken, false, false),
    ] {
        let gives_up = [false, true]
            .map(|is_out_of_time| gives_up_without_lock(lock, is_empty, is_out_of_time));
        assert_eq!(gives_up, [in_time, true], "{lock:?} {is_empty}");
    }
}

#[test]
fn processes_survive_only_if_none_has_gone_and_none_is_on_its_way() {
    assert_eq!(remains_after_timeout(5, 4, false), Remains::Dying);
    assert_eq!(remains_after_timeout(5, 5, true), Remains::Dying);
    assert_eq!(remains_after_timeout(5, 5, false), Remains::Surviving);
    assert_eq!(remains_after_timeout(5, 6, false), Remains::Surviving);
}
